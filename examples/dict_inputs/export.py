"""Export two torch models that take different dicts. Their weights are random: the shapes are the point.

Usage: export.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from torch import nn

Batch = dict[str, torch.Tensor]


class Shop(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shops, self.head = nn.Embedding(1000, 8), nn.Linear(8 + 2 + 1, 1)

    def forward(self, payment: Batch) -> Batch:
        features = [self.shops(payment["shop"]), payment["place"], payment["amount"].log1p()]
        return {"risk": self.head(torch.cat(features, 1)).sigmoid()}


class Customer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shops, self.head = nn.Embedding(1000, 8, padding_idx=0), nn.Linear(8 + 1, 1)

    def forward(self, customer: Batch) -> Batch:
        embedding = self.shops(customer["history"]).sum(1).tanh()
        risk = self.head(torch.cat([embedding, customer["amount"].log1p()], 1)).sigmoid()
        return {"risk": risk, "embedding": embedding}


def main(folder: Path) -> tuple[Shop, Customer]:
    torch.manual_seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    shop, customer = Shop().eval(), Customer().eval()
    rows = {0: torch.export.Dim("batch")}

    payment = {"shop": torch.tensor([1, 2]), "place": torch.rand(2, 2), "amount": torch.rand(2, 1)}
    program = torch.export.export(shop, (payment,), dynamic_shapes=(dict.fromkeys(payment, rows),))
    torch.export.save(program, folder / "shop.pt2")

    person = {"history": torch.ones(2, 5, dtype=torch.int64), "amount": torch.rand(2, 1)}
    shapes = {"history": {**rows, 1: torch.export.Dim("length")}, "amount": rows}
    torch.export.save(
        torch.export.export(customer, (person,), dynamic_shapes=(shapes,)), folder / "customer.pt2"
    )
    return shop, customer


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "artifacts")
