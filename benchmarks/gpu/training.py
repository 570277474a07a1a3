"""How fast a training step stays when it is fed from unconverted photographs, on two cores."""

from statistics import median

import torch
from torchvision.models import resnet18, resnet50

from gpu import feeds, timing
from gpu.part import attempt, verdict

MODELS = {"ResNet-50": (resnet50, 0.95), "ResNet-18": (resnet18, 0.9)}


def training_step(model, device):
    model = model.to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step(images, labels):
        if device.type == "cpu":  # A rehearsal, which would take seconds over whole images.
            images = images[..., :32, :32]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels % 1000)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()

    return step


def measure(make, step, alone):
    found = timing.rates(make(), step=step)
    rate = {"samples a second": median(found), "spread": timing.spread(found)}
    return rate | {"against the step alone": median(found) / (alone or median(found))}


def rows(device, work):
    feeds.hold_to_few_cores()
    torch.backends.cudnn.benchmark, size = True, timing.batch_size(device)
    resident = [
        (torch.randn(size, 3, 224, 224, device=device), torch.zeros(size, device=device).long())
    ]
    ways = feeds.feeds("crop, flip, normalise", device, size)
    for name, (model, target) in MODELS.items():
        step = training_step(model(), device)
        alone = measure(lambda: timing.Feed(resident, 1, device), step, None)
        yield {"model": name, "loader": "none: one batch on the device"} | alone
        for number, (loader, make) in enumerate(ways.items()):
            row = attempt(
                {"model": name, "loader": loader}, measure, make, step, alone["samples a second"]
            )
            yield row | ({} if number else verdict(row.get("against the step alone"), target, "{}"))
