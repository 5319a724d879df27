"""Optical flow with clustering, and LBP-TOP."""

import cv2
import numpy as np
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture


def dis_flow(pair):
    return cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(
        *map(np.ascontiguousarray, pair), None
    )


def horn_schunck(pair, smoothness=15.0, iterations=200):
    first, second = ndimage.gaussian_filter(pair.astype(float), (0, 2.75, 2.75))
    slopes = np.stack(np.gradient((first + second) / 2)[::-1])
    flow = np.zeros_like(slopes)
    for _ in range(iterations):
        mean = ndimage.uniform_filter(flow, (1, 3, 3))
        flow = mean - slopes * ((slopes * mean).sum(0) + second - first) / (
            smoothness + (slopes**2).sum(0)
        )
    return np.moveaxis(flow, 0, -1)


def mixture_labels(flow, count):
    return (
        GaussianMixture(count, random_state=0)
        .fit(flow[::4, ::4].reshape(-1, 2))
        .predict(flow.reshape(-1, 2))
        .reshape(flow.shape[:2])
    )


def flow_kmeans(pair, count):
    change, slope = (
        np.abs(np.diff(pair.astype(np.float32), axis=0)[0]),
        np.hypot(*np.gradient(pair[0].astype(np.float32))),
    )
    channels = np.dstack(
        [dis_flow(pair), np.log1p(change), np.log(change / (slope + 2) + 0.02)]
    )
    rows = cv2.GaussianBlur(channels, (0, 0), 4).reshape(-1, 4)
    return (
        KMeans(count, random_state=0)
        .fit_predict((rows - rows.mean(0)) / (rows.std(0) + 1e-9))
        .reshape(pair.shape[1:])
    )


def lbp_top(clip):
    """Square roots of the histograms of 8-neighbour codes on the three planes."""
    inside, parts = (slice(1, -1),) * 3, []
    for axes in ((1, 2), (0, 2), (0, 1)):
        ring = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        codes = sum(
            (np.roll(clip, step, axes) >= clip)[inside] << bit
            for bit, step in enumerate(ring)
        )
        parts.append(np.sqrt(np.bincount(codes.ravel(), minlength=256) / codes.size))
    return np.concatenate(parts)
