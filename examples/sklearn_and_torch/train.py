"""Train a random forest and a small network on the UCI wine data that ships with scikit-learn.

The data is by M. Forina and others (CC BY 4.0). Usage: train.py [FOLDER]
"""

import sys
from pathlib import Path

import joblib
import torch
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from torch import nn


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"probs": self.layers(features).softmax(-1)}


def main(folder: Path) -> tuple[RandomForestClassifier, Network]:
    folder.mkdir(parents=True, exist_ok=True)
    features, classes = load_wine(return_X_y=True)
    forest = RandomForestClassifier(50, random_state=0).fit(features, classes)
    joblib.dump(forest, folder / "forest.joblib")

    torch.manual_seed(0)
    network, x = Network(), torch.tensor(features, dtype=torch.float32)
    optimiser = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network.layers(x), torch.tensor(classes)).backward()
        optimiser.step()
    rows = {0: torch.export.Dim("batch")}
    program = torch.export.export(network.eval(), (x[:2].clone(),), dynamic_shapes=(rows,))
    torch.export.save(program, folder / "network.pt2")
    return forest, network


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "artifacts")
