"""Words too common to say what a message is about, and two lists that refine them.

The language of a text is unknown, so a word is left out here if it has a meaning of its own in
another of these languages, such as the German "die", "war" and "hat". IDF discounts those.
"""

_ENGLISH = """
a about above after again against all also am an and any anything are aren as at be because been
before being below between both but by can cannot could couldn d did didn do does doesn doing don
done down during each either else ever few for from further get gets getting got had hadn has hasn
have haven having he her here hers herself him himself his how i if in into is isn it its itself
just let ll m many may me might more most much must my myself no nor not now of off on once only or
other our ours ourselves out over own re really s same shall she should shouldn so some something
such t than that the their theirs them themselves then there these they this those through to too
under until up us ve very was wasn we were weren what when where which while who whom whose why will
with would wouldn you your yours yourself yourselves
ah alright bye cool goodbye great haha hello hey hi hmm lol nice nope oh ok okay please sorry sure
thank thanks well wow yeah yep yes
"""
_GERMAN = """
aber auch auf aus bei bist bitte danke das dass dein deine dem der des dich dir doch du ein eine
einem einen einer er es für habe haben hallo hast ich ihr im ist ja mein meine meinem meinen meiner
mich mir mit nach nein nicht noch oder sein sich sie sind und uns von wann warum wer wie wir wo zu
"""
_SPANISH = """
adiós como cual cuando de del donde el ella en eres esta este esto fue gracias hola la las le lo los
mi mis muy nos para pero por que quien se si su sus te tu tus un una y ya yo
"""
_FRENCH = """
au aux avec bonjour ce cette dans elle est et il j je l les ma merci mes mon ne nous ou oui pas qu
qui quoi sont sur une vous
"""
_RUSSIAN = """
а бы был была были было в вас во вот все вы где да для до его ее если есть же за и из или их к как
когда кто ли меня мне мое моего моей мои мой мою моя мы на нас не нет но ну о ок он она они от по
пожалуйста пока почему привет с спасибо так тебе тебя то ты у уже что это я
"""
_HINDI = """
आप और कब कहाँ का कि की के को कौन क्या क्यों ठीक तुम तो था थी थे धन्यवाद नमस्ते नहीं ने पर भी मुझे में मेरा
मेरी मेरे मैं यह वह से हम हाँ हूँ है हैं हो
"""
_ARABIC = """
أن أنا أنت أو أين إلى التي الذي حسنا ذلك شكرا على عن في كان كيف لا لم لي ما ماذا متى مرحبا مع من
نحن نعم هذا هذه هل هو هي و
"""
_KOREAN = (
    "감사합니다 고마워 그 나 나는 내 내가 너 네 뭐 뭐야 아니 안녕 안녕하세요 우리 응 저 저는 제"
)

SPACED = " ".join([_ENGLISH, _GERMAN, _SPANISH, _FRENCH, _RUSSIAN, _HINDI, _ARABIC, _KOREAN])
"""Stop words that stand between spaces."""

SMALL_TALK = """
afternoon agree amazing anyone awesome bad best better brb cheers come day evening everybody
everyone fine folks fun funny give glad go going good guys hah heh hehe help kind know later like
lmao lot love luck make mean morning need never night np one plz right said say see soon sound still
talk tell thing think thx time today tomorrow tonight true try ty want way welcome wonderful
"""
"""English words that help to rank messages, but that alone are no reason to recall any."""

DECISIVE = """
above after aren before below can cannot didn doesn don down false few hasn haven he her him his in
isn more most never no nor not off on out over she true under up wasn weren won yes
zero one two three four five six seven eight nine ten eleven twelve
"""
"""English words that no other word can replace without changing what a sentence claims."""

UNSPACED = """
你好 您好 好的 谢谢 謝謝 再见 再見 什么 什麼 怎么 怎麼
的 了 是 我 你 您 他 她 它 们 們 吗 嗎 呢 吧 啊 嗯 这 這 那 在 有 不 也 很
ありがとう ございます こんにちは こんばんは おはよう さようなら はい いいえ
です でした ます ました ません ください これ それ あなた を 私 僕 何
สวัสดี ขอบคุณ ครับ ค่ะ โอเค อะไร ของ ฉัน คุณ เป็น และ ไม่ ที่
"""
"""Stop words of Chinese, Japanese and Thai, which are found anywhere in a run of letters."""
