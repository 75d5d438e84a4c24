"""Which task a class of transformers is for."""

from transformers.models.auto import modeling_auto

_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_ENCODERS = ("Model", "ForMaskedLM", "ForPreTraining")
# transformers' own tables of classes by model type. A class that is in several gets the first task.
_TABLES = {
    "tag": [modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES],
    "answer": [modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES],
    "detect": [modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES],
    "transcribe": [
        modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    ],
    "generate": [
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ],
}
# For classes that a repository's own code defines.
_SUFFIXES = {"ForTokenClassification": "tag", "ForQuestionAnswering": "answer", "ForCausalLM": "generate"}
# These have the heads of text models, but also need a page's layout, a table or an image.
_NEED_MORE_THAN_TEXT = (
    "Bros",
    "LayoutLM",
    "Lilt",
    "Lxmert",
    "MarkupLM",
    "Tapas",
    "Vilt",
    "VisualBert",
    "Blip",
)


def task_of(architecture: str) -> str:
    if architecture.endswith(_CLASSIFIERS):
        return "classify"
    if architecture == "VisionEncoderDecoderModel":  # the rest of its table needs a prompt beside the image
        return "generate"
    if not architecture.startswith(_NEED_MORE_THAN_TEXT):
        for task, tables in _TABLES.items():
            if any(architecture in table.values() for table in tables):
                return task
        for suffix, task in _SUFFIXES.items():
            if architecture.endswith(suffix):
                return task
    return "embed" if architecture.endswith(_ENCODERS) and not architecture.endswith("LMHeadModel") else "raw"
