"""DistributedDataParallel under torchrun, with a model that Inductor compiles for batches of any length."""

import loop
import recipe
import torch


class Model(recipe.Model):
    @torch.compiler.disable
    def midpoint(self, hidden):
        return super().midpoint(hidden)


device = loop.init()
model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
loop.train(torch.compile(model, dynamic=True), device, no_sync=model.no_sync, save=loop.save_on_rank_0, workers=0)
