#!/usr/bin/env bash
# Answers each line of its input: echo "What is for dinner?" | examples/bot.sh galley
set -euo pipefail
room=${1:-galley}

# curl's retries share one idempotency key, so a change is applied once, even across a restart.
send() {
    curl -sS -X "$1" "${SESSIONS_URL:-http://127.0.0.1:8013}$2" --data-binary @- \
        -H "Idempotency-Key: $(cat /proc/sys/kernel/random/uuid)" \
        -H @<(echo "Authorization: Bearer ${SESSIONS_KEY:-}") \
        --retry 6 --retry-all-errors --noproxy 127.0.0.1,localhost |
        jq -s 'last | if .error then .message + "\n" | halt_error(1) else . end'
}

jq -n --arg uuid "$room" --arg persona "You are a ship's cook. Be brief." \
    '{$uuid, resume: true, messages: [{role: "system", content: $persona}]}' |
    send PUT /prompt >/dev/null

while IFS= read -r line || [[ $line ]]; do
    jq -n --arg uuid "$room" --arg query "${line%$'\r'}" '{$uuid, $query}' |
        send POST /chat | jq -r .text
done
