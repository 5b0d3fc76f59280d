// Helpers for waiting.

/** Settles as `promise` does, or rejects as soon as `signal` aborts. */
export function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal?.removeEventListener("abort", abort));
  });
}

export const sleep = (ms, signal) =>
  unlessAborted(new Promise((resolve) => setTimeout(resolve, ms)), signal);

export const isAbort = (error) => error.name === "AbortError";

/** Wraps `job` so that its runs never overlap. Calls during a run share the next run. */
export function serialized(job) {
  let last = Promise.resolve();
  let next = null;
  function run() {
    next = null;
    return job();
  }
  return () => (next ??= last = last.then(run, run));
}
