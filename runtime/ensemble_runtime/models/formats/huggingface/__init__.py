"""A Hugging Face repository, loaded by the library that it was saved for.

sentence-transformers embeds texts and reranks them. transformers classifies, embeds images and CLIP's texts,
does what is in `tasks/`, and serves a model's `raw` tensors.
"""

from ensemble_runtime.errors import LoadError
from ensemble_runtime.models.formats.huggingface import heads, raw, tasks
from ensemble_runtime.models.formats.huggingface.pretrained import Pretrained
from ensemble_runtime.models.formats.huggingface.repository import Repository
from ensemble_runtime.models.interface import Loaded, Setup


def load(setup: Setup) -> Loaded:
    repository = Repository(setup)
    if not repository.is_for_sentence_transformers:
        pretrained = Pretrained(repository)
        if repository.task in tasks.TASKS:
            return tasks.load(pretrained)
        return raw.load(pretrained) if repository.task == "raw" else heads.load(pretrained)
    try:  # only here, since it brings scikit-learn and SciPy into memory
        from ensemble_runtime.models.formats.huggingface import sentences
    except ModuleNotFoundError as error:
        raise LoadError(
            f"it needs {error.name}, which is missing; run: pip install 'ensemble-serving[huggingface]'"
        ) from None
    return sentences.load(repository)
