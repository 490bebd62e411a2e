"""A linear probe: how well do the features of a frozen network tell three kinds of image apart?

Run it with `python examples/linear_probe.py`. The images are generated and the network has random
weights, so nothing is downloaded. Put your own loader and pretrained network in their place.
"""

import torch
from lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lit_linreg import AnalyticSolution, Arrays, LinearRegression

SIDE = 12
KINDS = ("horizontal", "vertical", "diagonal")


class Backbone(nn.Module):
    """A small convolutional network that gives 32 features for an image, and counts its calls."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, kernel_size=3),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
        )
        self.calls = 0

    def forward(self, images: Tensor) -> Tensor:
        self.calls += 1
        return self.layers(images)


def striped_images(count: int) -> list[dict[str, Tensor | str]]:
    """Return noisy images of stripes, each with the name of the stripes' direction."""
    row, column = torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")
    across_stripes = dict(zip(KINDS, (row, column, row + column), strict=True))
    samples = []
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        stripes = torch.sin(1.5 * across_stripes[kind] + 2 * torch.pi * torch.rand(()))
        samples.append({"image": stripes + torch.randn(1, SIDE, SIDE), "kind": kind})
    return samples


def main() -> None:
    """Fit the probe, print its scores, and classify some new images."""
    torch.manual_seed(0)
    loader = DataLoader(striped_images(1200), batch_size=100)
    backbone = Backbone().eval()  # Without eval(), dropout would add noise to the features.

    # The network runs here, once for each batch. A y of words holds classes.
    data = Arrays.from_loader(loader, lambda batch: (backbone(batch["image"]), batch["kind"]))

    probe = LinearRegression(solver="analytic", ridge="auto")
    trainer = Trainer(
        callbacks=[AnalyticSolution()],
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(probe, data)
    print(f"Test accuracy: {probe.results.analytic.test.accuracy:.1%}")
    print(f"The network ran {backbone.calls} times, for {len(loader)} batches.")

    new = next(iter(DataLoader(striped_images(3), batch_size=3)))
    with torch.no_grad():
        predicted = probe.predict(backbone(new["image"]))["predicted_y"]
    print(f"Predicted {predicted.tolist()} for {new['kind']}.")


if __name__ == "__main__":
    main()
