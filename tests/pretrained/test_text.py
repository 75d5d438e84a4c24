"""The tasks on text, from `uri` alone, with concurrent callers, against transformers for each alone."""

import json

import pytest
import transformers
from click.testing import CliRunner

from ensemble_runtime import Client
from ensemblectl.main import main
from tests.serving import serve, service

pytestmark = pytest.mark.pretrained

MODELS = {
    "tag": "dslim/bert-base-NER",
    "answer": "distilbert/distilbert-base-cased-distilled-squad",
    "zero-shot": "facebook/bart-large-mnli",
    "t5": "google/flan-t5-small",
    "gpt": "distilbert/distilgpt2",
}
FILLER = "The weather was mild, and nothing much happened that day. " * 50  # over 512 tokens
STORY = "Zoë Müller 🙂 left Warsaw for Paris in 1891, where she studied physics."


@pytest.fixture(scope="module")
def served():
    models = [{"name": name, "uri": f"hf://{uri}", "expose": True} for name, uri in MODELS.items()]
    with serve(service({"models": models, "steps": [{"name": "tag", "model": "tag"}]})) as served:
        assert "unbatched" not in served.log
        yield served


def at_once(served, model, requests, **parameters):
    with Client(served.url) as client:
        client.metadata(model)
        futures = [client.submit(model, request, parameters=parameters) for request in requests]
        answers = [future.result() for future in futures]
    passes, rows = served.batches(model)
    assert passes < rows
    return answers


def test_tag(served):
    texts = [FILLER + STORY, STORY, "", "It rained.", "Ada Lovelace lived in London."] * 2
    answers = [answer["entities"][0] for answer in at_once(served, "tag", [{"text": text} for text in texts])]
    plain = transformers.pipeline(
        "ner", MODELS["tag"], aggregation_strategy="first", stride=128, device="cpu"
    )
    for text, ours in zip(texts[:5], answers, strict=False):
        assert ours == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in plain(text)]
    assert [texts[0][each["start"] : each["end"]] for each in answers[0][1:]] == ["Warsaw", "Paris"]


def test_answer(served):
    asked = [
        ("What did she study?", FILLER + STORY + " " + FILLER),
        ("When did she leave?", STORY),
        ("Who left?", STORY),
        ("Who left?", ""),
    ]
    answers = at_once(served, "answer", [{"question": q, "context": c} for q, c in asked] * 2)
    assert [answer["answer"][0].decode() for answer in answers[:4]] == ["physics", "1891", "Zoë Müller", ""]
    for (_, context), answer in zip(asked, answers, strict=False):
        assert context[answer["start"][0] : answer["end"][0]] == answer["answer"][0].decode()
    # From the question-answering pipeline of transformers 4.52, since version 5 has none.
    assert [answer["score"][0] for answer in answers[:3]] == pytest.approx(
        [0.95018, 0.98612, 0.81781], abs=1e-4
    )


def test_zero_shot(served):
    asked = [
        ("I burnt the onions again.", ["travel", "cooking", "money"]),
        ("Our flight to Lisbon leaves at noon, so pack tonight.", ["travel", "sport"]),
        ("Shares fell.", ["money"]),
        ("We won the match.", ["sport", "cooking"]),
    ]
    answers = at_once(served, "zero-shot", [{"text": text, "labels": labels} for text, labels in asked])
    plain = transformers.pipeline("zero-shot-classification", MODELS["zero-shot"], device="cpu")
    for (text, labels), answer in zip(asked, answers, strict=True):
        ranked = plain(text, labels)
        theirs = dict(zip(ranked["labels"], ranked["scores"], strict=True))
        assert dict(zip(labels, answer["scores"][0], strict=True)) == pytest.approx(theirs, abs=1e-4)
    typed = [f"text={asked[3][0]}", f"text={asked[0][0]}", 'labels=["sport", "cooking"]', "--json"]
    printed = CliRunner().invoke(main, ["infer", f"{served.url}/v2/models/zero-shot", *typed]).stdout
    assert [row.index(max(row)) for row in json.loads(printed)["scores"]] == [0, 1]


@pytest.mark.parametrize("name", ["t5", "gpt"])
def test_generate(served, name):
    prompts = ["Translate to German: The house is small.", "Who wrote Hamlet?", "Once", f"Summarize: {STORY}"]
    answers = at_once(served, name, [{"text": prompt} for prompt in prompts], max_new_tokens=16)
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(MODELS[name])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = tokenizer(prompt, return_tensors="pt")
        new = model.generate(**tokens, max_new_tokens=16)[
            0, 0 if name == "t5" else tokens.input_ids.shape[1] :
        ]
        assert answer["text"][0].decode() == tokenizer.decode(new, skip_special_tokens=True) != ""
