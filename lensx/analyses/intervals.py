"""95% intervals of a mean over rows that come in clusters, such as the rows of one prompt.

With y a prompt's total and n its rows, the mean is sum(y) / sum(n). Its variance comes from the spread of
y - mean * n between prompts, so six sums are enough: of y, n, y*y, y*n, n*n, and prompts with any row.
"""

import numpy as np
from scipy.special import stdtrit

Z = 1.959964


def _count(flags: np.ndarray) -> np.ndarray:
    """Column sums of booleans. Sums that stay in one byte are ten times faster than those that widen."""
    whole = len(flags) // 255 * 255
    runs = flags[:whole].view(np.uint8).reshape(255, -1).sum(0, dtype=np.uint8)
    return runs.reshape(-1, flags.shape[1]).sum(0) + flags[whole:].sum(0)


def moments_of(y: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Of [prompts, ...] totals."""
    if y.dtype == bool:  # one row per prompt, so every square is the value itself
        ys, ns = _count(y), _count(n)
        return np.stack([ys, ns, ys, ys, ns, ns])
    y, n = y.astype(float, copy=False), n.astype(float, copy=False)
    products = (np.einsum("p...,p...->...", a, b) for a, b in [(y, y), (y, n), (n, n)])
    return np.stack([y.sum(0), n.sum(0), *products, (n > 0).sum(0)])


def estimates_of(moments: np.ndarray, share: bool, least: float = 0) -> np.ndarray:
    """The mean, its interval's two ends, the rows and the prompts."""
    y, n, yy, yn, nn, prompts = moments
    with np.errstate(all="ignore"):
        mean = y / n
        spread = np.maximum(yy - 2 * mean * yn + mean**2 * nn, 0)
        variance = np.where(prompts > 1, spread / n**2 * prompts / (prompts - 1), np.nan)
        centre, half = mean, stdtrit(prompts - 1, 0.975) * np.sqrt(variance)  # Student's t
        if share:  # Wilson's interval, on as many independent rows as would give this variance
            size = np.where(variance > 1e-18, np.minimum(mean * (1 - mean) / variance, n), prompts)
            centre = (mean + Z**2 / (2 * size)) / (1 + Z**2 / size)
            half = Z * np.sqrt(mean * (1 - mean) / size + Z**2 / (4 * size**2)) / (1 + Z**2 / size)
            half = np.where(prompts > 1, half, np.nan)
    return np.stack(
        [mean, np.maximum(centre - half, least), np.minimum(centre + half, 1 if share else np.inf), n, prompts]
    )


def clustered_mean(values: np.ndarray, clusters: np.ndarray, share: bool) -> np.ndarray:
    """Of [rows, ...] values in memory: the mean, and its interval's two ends."""
    _, owner, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    totals = np.zeros((len(sizes), *values.shape[1:]))
    np.add.at(totals, owner, values)
    return estimates_of(moments_of(totals, np.broadcast_to(sizes, totals.T.shape).T), share, 0 if share else -np.inf)[
        :3
    ]
