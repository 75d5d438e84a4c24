"""Train three small, different classifiers on the UCI handwritten digits that ship with scikit-learn.

The data is by E. Alpaydin and C. Kaynak (CC BY 4.0). Usage: train.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def logits(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels / 16)

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"probs": self.logits(pixels).softmax(-1)}


def untrained() -> dict[str, Classifier]:
    square = nn.Unflatten(1, (1, 8, 8))
    return {
        "linear": Classifier(nn.Linear(64, 10)),
        "mlp": Classifier(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)),
        "cnn": Classifier(
            square, nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(144, 10)
        ),
    }


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    pixels, digits = load_digits(return_X_y=True)
    train_pixels, test_pixels, train_digits, test_digits = train_test_split(
        pixels.astype(np.float32), digits, test_size=0.25, random_state=0
    )
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "held_out.npz", pixels=test_pixels, digits=test_digits)
    inputs, targets = torch.from_numpy(train_pixels), torch.from_numpy(train_digits)
    for name, model in untrained().items():
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(500):
            batch = torch.randint(len(inputs), (128,))
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.logits(inputs[batch]), targets[batch]).backward()
            optimizer.step()
        # Without `dynamic_shapes` the file would take one batch size only.
        shapes = {"pixels": {0: torch.export.Dim("batch")}}
        program = torch.export.export(model.eval(), (inputs[:2].clone(),), dynamic_shapes=shapes)
        torch.export.save(program, folder / f"{name}.pt2")
        print(f"trained {name}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("artifacts"))
