"""A NumPy model of the compressed allreduce that docs/reference/formats.md specifies."""

import os

import numpy as np

import roundel.numpy as rd

BLOCK = 256
F32 = np.float32
# Settings with which each rank of a pool counts as its own host.
SEPARATE_HOSTS = {"ROUNDEL_TRANSPORT": "auto", "ROUNDEL_HOST_ID": "{rank}"}


def move_to_hosts(layout, **settings):
    """Restart the pool's job on simulated hosts. `layout` has a host letter for each rank."""
    host = layout[rd.rank()]
    rd.shutdown()
    os.environ.update(settings, ROUNDEL_HOST_ID=host)
    rd.init()


def hosts_of(layout):
    return [[rank for rank, own in enumerate(layout) if own == h] for h in dict.fromkeys(layout)]


def to_bf16(values):
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F32)


def to_fp16(values):
    return values.astype(np.float16).astype(F32)


def cast_sum(layout, inputs, narrow):
    """For up to three hosts. Only what leaves a host is rounded."""
    partials = [sum(inputs[rank] for rank in host) for host in hosts_of(layout)]
    return partials[0] if len(partials) == 1 else narrow(sum(map(narrow, partials)))


def to_steps(block):
    largest = np.abs(block).max()
    if not largest < 2.0**127:
        return F32(np.nan), np.zeros_like(block)
    if largest < 2.0**-118:
        return F32(0), np.zeros_like(block)
    return largest / F32(127), np.rint(block * (F32(127) / largest))


class Int8:
    """One tensor's reductions, with every rank's residual."""

    def __init__(self, layout, count):
        self.hosts = hosts_of(layout)
        self.residuals = np.zeros((len(layout), count), F32)

    def reduce(self, inputs, scale=1.0):
        """The sum, multiplied by `scale`."""
        inputs = [np.asarray(values).ravel() for values in inputs]
        result = np.empty_like(inputs[0])
        blocks, rails = -(-len(result) // BLOCK), min(map(len, self.hosts))
        for block in range(blocks):
            part = slice(block * BLOCK, (block + 1) * BLOCK)
            owner, rail = divmod(block * len(self.hosts) * rails // blocks, rails)
            sums = [
                sum(inputs[rank][part] for rank in host) + self.residuals[host[rail], part]
                for host in self.hosts
            ]
            total = sums[owner]
            for index, host in enumerate(self.hosts):
                if index != owner:
                    step, steps = self._round(sums[index], host[rail], part)
                    total = total + steps * step
            step, steps = self._round(total, self.hosts[owner][rail], part)
            result[part] = steps * (step * F32(scale))
        return result

    def _round(self, values, rank, part):
        step, steps = to_steps(values)
        if np.isfinite(step):
            self.residuals[rank, part] = to_bf16(values - steps * step)
        return step, steps
