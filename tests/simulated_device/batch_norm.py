"""The operators of `SyncBatchNorm`, which have no CPU kernel, in terms of ones that do."""


def _others(tensor):
    """Every dimension but the channels."""
    return [0, *range(2, tensor.dim())]


def _by_channel(values, like):
    return values.view(1, -1, *[1] * (like.dim() - 2))


def _stats(inputs, eps):
    variance = inputs.var(_others(inputs), correction=0)
    return inputs.mean(_others(inputs)), (variance + eps).rsqrt()


def _gather_stats(inputs, means, invstds, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(inputs, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    result = (inputs - _by_channel(mean, inputs)) * _by_channel(scale, inputs)
    return result if bias is None else result + _by_channel(bias, inputs)


def _backward_reduce(grad, inputs, mean, invstd, weight, *wanted):
    plain = grad.sum(_others(grad))
    centred = (grad * (inputs - _by_channel(mean, inputs))).sum(_others(grad))
    return plain, centred, centred * invstd, plain.clone()


def _backward_inputs(grad, inputs, mean, invstd, weight, plain, centred, counts):
    slope = _by_channel(invstd**2 * centred / counts.sum(), inputs)
    grad = grad - _by_channel(plain / counts.sum(), inputs)
    scale = invstd if weight is None else invstd * weight
    return (grad - (inputs - _by_channel(mean, inputs)) * slope) * _by_channel(scale, inputs)


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_inputs,
}
