"""Real JAX on CPUs. Its collectives go through a copy of gloo that is its own."""

import os

import jax
import script
from jax.experimental import multihost_utils

jax.config.update("jax_cpu_collectives_implementation", "gloo")
size = int(os.environ["WORLD_SIZE"])
jax.distributed.initialize("127.0.0.1:29500", size, script.RANK, cluster_detection_method="deactivate")


def step():
    multihost_utils.process_allgather(jax.numpy.ones(4))


script.run(globals())
