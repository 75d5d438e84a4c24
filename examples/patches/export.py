"""Export the model that the patches go through: an unsharp mask, which needs no training."""

from pathlib import Path

import torch
from torch.nn import functional


class Enhancer(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        blurred = functional.avg_pool2d(x.permute(0, 3, 1, 2), 5, 1, 2, count_include_pad=False)
        return (2 * x - blurred.permute(0, 2, 3, 1)).clamp(0, 1)


if __name__ == "__main__":
    folder = Path(__file__).parent / "artifacts"
    folder.mkdir(exist_ok=True)
    rows = {"x": {0: torch.export.Dim("batch")}}
    program = torch.export.export(Enhancer(), (torch.rand(2, 112, 112, 3),), dynamic_shapes=rows)
    torch.export.save(program, folder / "enhancer.pt2")
