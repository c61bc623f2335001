"""LangChain embeds, reranks and chats against one server. Start that with:

    instep serve HuggingFaceTB/SmolLM2-135M-Instruct sentence-transformers/all-MiniLM-L6-v2 \
        cross-encoder/ms-marco-MiniLM-L6-v2

This needs `pip install langchain-openai langchain-cohere`.
"""

import sys

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"

embedder = OpenAIEmbeddings(
    model="sentence-transformers/all-MiniLM-L6-v2",
    base_url=f"{url}/v1",
    api_key="unused",
    # Otherwise it sends the token ids of OpenAI's tokenizer, which the server refuses.
    check_embedding_ctx_length=False,
)
reranker = CohereRerank(
    model="cross-encoder/ms-marco-MiniLM-L6-v2", base_url=url, cohere_api_key="unused", top_n=1
)
chat = ChatOpenAI(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    base_url=f"{url}/v1",
    api_key="unused",
    temperature=0,
    max_tokens=40,
)

notes = [
    "Sourdough needs a day to rise.",
    "The ferry to the island takes bicycles for free.",
    "The last ferry to the island leaves at 9 pm.",
    "The library is closed on Mondays.",
    "The island has one hotel and two beaches.",
]
question = "When is the last boat to the island?"

found = InMemoryVectorStore.from_texts(notes, embedder).similarity_search(question, k=3)
print("Found:", *(f"- {note.page_content}" for note in found), sep="\n")

[best] = reranker.compress_documents(found, question)
print("Best:", best.page_content)

print("Answer:", chat.invoke(f"{best.page_content}\n\n{question}").text)
