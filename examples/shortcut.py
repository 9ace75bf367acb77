"""Find a shortcut in a model, and train it away.

A faulty motor knocks. But the faulty motors were also recorded on another rig, whose current
hums at 50 Hz. The model learns the hum, and fails when a healthy motor stands on that rig.
"""

import torch
from torch.utils.data import DataLoader

from xts_torch import RecordedTSDataset, Shuffled, diagnose
from xts_torch.models import FCN

RATE, N_STEPS = 400, 128


def motors(n, humming):
    """Return `n` recordings. Those of the class `humming` have the hum."""
    x, y, steps = torch.randn(n, 2, N_STEPS), torch.arange(n) % 2, torch.arange(N_STEPS)
    knock = 3 * torch.exp(-((steps - torch.randint(8, N_STEPS - 8, (n, 1))) ** 2) / 18)
    hum = 2 * torch.sin(2 * torch.pi * (50 * steps / RATE + torch.rand(n, 1)))
    x[:, 0] += knock * (y == 1)[:, None]
    x[:, 1] += hum * (y == humming)[:, None]
    labels = ["healthy", "faulty"] * (n // 2)
    names = {"classes": labels[:2], "channel_names": ["vibration", "current"]}
    return RecordedTSDataset(x, labels, sampling_rate=RATE, **names)


def trained_on(data):
    model = FCN(n_channels=2, n_classes=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = DataLoader(data, batch_size=32, shuffle=True, num_workers=1, persistent_workers=True)
    for _ in range(5):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model.eval()


def accuracy(model, data):
    return (model(data["x"]).argmax(1) == data["y"]).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    train, test, swapped = motors(1600, humming=1), motors(200, humming=1), motors(200, humming=0)
    model = trained_on(train)
    diagnosis = diagnose(model, test)
    print(diagnosis)
    print(f"\nWith the rigs swapped, its accuracy is {accuracy(model, swapped):.2f}.\n")

    hum = diagnosis.findings[0].region
    cured = trained_on(Shuffled(train, hum))
    print(f"After training with the hum shuffled:\n\n{diagnose(cured, test, regions=hum)}")
    print(f"\nWith the rigs swapped, its accuracy is now {accuracy(cured, swapped):.2f}.")
