"""Small torch and transformers models, saved as a user would save them."""

import io
import json

import numpy as np
import torch
from PIL import Image

BATCH = torch.export.Dim("batch")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "indeed"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def mlp():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3)).eval()


def module_of(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def export(folder, module, *args, shapes=None, **keywords):
    path = folder / "model.pt2"
    torch.export.save(torch.export.export(module, args, keywords, dynamic_shapes=shapes), path)
    return path


def plain(module, *arrays):
    with torch.inference_mode():
        return module(*map(torch.tensor, arrays)).float().numpy()


def bert(folder, head="BertForSequenceClassification", **config):
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(WORDS), max_position_embeddings=64, initializer_range=0.3, **SMALL, **config
    )
    model = getattr(transformers, head)(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def edit_config(folder, name="config.json", **fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def vit(folder):
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, initializer_range=0.3, num_labels=3, **SMALL)
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 32}'
    )
    return model, AutoImageProcessor.from_pretrained(folder)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()
