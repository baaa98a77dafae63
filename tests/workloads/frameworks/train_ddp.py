"""DistributedDataParallel under torchrun, with a worker for each rank's loader."""

import loop
import recipe
import torch

device = loop.init()
model = torch.nn.parallel.DistributedDataParallel(recipe.Model().to(device))
loop.train(model, device, no_sync=model.no_sync, save=loop.save_on_rank_0, workers=1)
