"""An Accelerate script as a job: Accelerate does the mixed precision, and Reknit the data and the gradients.

pip install . torch accelerate
reknit run -n 3 --restarts 3 -- examples/accelerate_loop.py
"""

import argparse
import os

import torch
from accelerate import Accelerator

import reknit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--precision", default="no", choices=["no", "bf16", "fp16"])
parser.add_argument("--save", default="classifier.pt")
parser.add_argument("--exact", action="store_true")
options = parser.parse_args()

# With these, Accelerate would start a process group and wrap the model in DDP.
os.environ.pop("LOCAL_RANK", None)
os.environ.pop("WORLD_SIZE", None)
accelerator = Accelerator(mixed_precision=options.precision, device_placement=False)

torch.manual_seed(0)
points = torch.randn(1000, 8)
dataset = torch.utils.data.TensorDataset(points, points[:, :4].argmax(1))
model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.7)

job = reknit.join({"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": accelerator.scaler})
model, optimizer = accelerator.prepare(model.to(job.device), optimizer)

for step in job.steps(dataset, global_batch=96, micro_batch=16, epochs=4, exact=options.exact, progress=True):
    for x, y in step:
        loss = torch.nn.functional.cross_entropy(model(x.to(job.device)), y.to(job.device))
        accelerator.backward(loss)
        step.record(loss=loss)
    if step.commit():
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    optimizer.zero_grad()

job.once(lambda: accelerator.save(accelerator.unwrap_model(model).state_dict(), options.save))
