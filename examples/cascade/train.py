"""Train one small model and three big ones on the first 1,200 digits, and hold out the other 597.

The data is E. Alpaydin and C. Kaynak's Optical Recognition of Handwritten Digits (UCI, CC BY 4.0), as
scikit-learn ships it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

TRAINING, BATCH = 1200, 50


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"probs": self.layers(pixels).softmax(-1)}


def small() -> Classifier:
    return Classifier(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def big(width: int) -> Classifier:
    def block(before: int, after: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())

    blocks = block(1, width), block(width, 2 * width), nn.MaxPool2d(2), block(2 * width, 2 * width)
    return Classifier(*blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * width, 10))


def train(model: Classifier, pixels: torch.Tensor, digits: torch.Tensor, epochs: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=epochs * TRAINING // BATCH)
    for _ in range(epochs):
        for rows in torch.randperm(TRAINING).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.layers(pixels[rows]), digits[rows]).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64, help="channels of a big model's first layer")
    parser.add_argument("--epochs", type=int, default=8, help="of each big model")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # batches this small gain little from more
    data = load_digits()
    pixels = (data.images[:, None] / 16).astype(np.float32)
    folder = Path(__file__).parent / "artifacts"
    folder.mkdir(exist_ok=True)
    np.savez(folder / "held_out.npz", pixels=pixels[TRAINING:], digits=data.target[TRAINING:])
    known = torch.from_numpy(pixels[:TRAINING]), torch.from_numpy(data.target[:TRAINING])
    for name, model in {"small": small(), **{f"big-{n}": big(options.width) for n in (1, 2, 3)}}.items():
        train(model, *known, 20 if name == "small" else options.epochs)
        rows = {"pixels": {0: torch.export.Dim("batch")}}
        program = torch.export.export(model.eval(), (known[0][:2].clone(),), dynamic_shapes=rows)
        torch.export.save(program, folder / f"{name}.pt2")
        print(f"trained {name}")


if __name__ == "__main__":
    main()
