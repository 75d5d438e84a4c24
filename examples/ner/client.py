"""Send sentences of different lengths at once, and print the names in each. Usage: client.py [URL]"""

import os
import sys

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # read once, at import

from transformers import AutoConfig, AutoTokenizer

from ensemble_runtime import Client

MODEL = "dslim/bert-base-NER"
SENTENCES = [
    "Ada Lovelace lived in London.",
    "The Danube flows through Vienna and Budapest on its long way to the Black Sea.",
    "Marie Curie left Warsaw for Paris, where she studied physics.",
    "It rained.",
]


def main(url: str) -> None:
    tokenizer, labels = AutoTokenizer.from_pretrained(MODEL), AutoConfig.from_pretrained(MODEL).id2label
    requests = [tokenizer(sentence, return_tensors="np") for sentence in SENTENCES]
    with Client(url) as client:
        answers = [client.submit("ner", dict(request)) for request in requests]
        for sentence, request, answer in zip(SENTENCES, requests, answers, strict=True):
            tags = [labels[index] for index in answer.result()["logits"][0].argmax(-1)]
            found = [
                f"{token}/{tag}" for token, tag in zip(request.tokens(), tags, strict=True) if tag != "O"
            ]
            print(sentence, *found, sep="  ")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000")
