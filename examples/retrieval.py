"""Answers a question from a few notes: embeds them, reranks the nearest, and gives the best to a chat model.

steeple serve ibm-granite/granite-4.0-350m ibm-granite/granite-embedding-30m-english cross-encoder/ms-marco-MiniLM-L6-v2
python examples/retrieval.py "When does the last ferry return?"
"""

import sys
from operator import mul

from steeple import Client

NOTES = [
    "The first ferry leaves Orlin at 6:40, and the last one returns at 22:15.",
    "Dogs travel free on the ferry, but must stay on a lead on the open deck.",
    "A day ticket costs 9 euros. Children under six need no ticket.",
    "The ferry takes twelve cars, and places must be booked a day ahead.",
    "Dogs are banned from the north beach while the terns nest, from May to July.",
    "The harbour cafe serves breakfast until eleven and is closed on Mondays.",
]
question = sys.argv[1] if len(sys.argv) > 1 else "When does the last ferry return?"

# The server has one model of each kind, so no call needs to name one.
with Client(sys.argv[2] if len(sys.argv) > 2 else "localhost:50051") as client:
    index = dict(zip(NOTES, client.embed(NOTES).vectors, strict=True))

    # This model's vectors have length 1, so their dot product is their cosine.
    [wanted] = client.embed([question]).vectors
    nearest = sorted(NOTES, key=lambda note: -sum(map(mul, index[note], wanted)))[:3]

    best = nearest[client.rerank(question, nearest, top_n=1).results[0].index]
    print("Source:", best)

    prompt = f"Answer in one sentence, from this note.\n\nNote: {best}\n\nQuestion: {question}"
    for chunk in client.stream_chat([{"role": "user", "content": prompt}], max_tokens=60, temperature=0):
        print(chunk.text, end="", flush=True)
    print()
