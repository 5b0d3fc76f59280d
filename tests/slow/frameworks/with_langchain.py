"""LangChain's embeddings on their defaults, which send OpenAI's token ids, and a chat call."""

from common import TEXTS, has_our_vectors, run_recipe, stored  # isort: skip

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

for embeddings in (OpenAIEmbeddings(), OpenAIEmbeddings(check_embedding_ctx_length=False)):
    assert has_our_vectors(embeddings.embed_documents(TEXTS))
    [found] = InMemoryVectorStore.from_texts(TEXTS, embeddings).similarity_search(TEXTS[1], k=1)
    assert found.page_content == TEXTS[1]

assert ChatOpenAI().invoke("«Hi»").text == "Hi"

recipe, printed = run_recipe()
assert printed[:2] == ["ok", "ok"] and printed[2] in ("flour", "rum")
assert len(stored(recipe["conversation"].id)) == 4
