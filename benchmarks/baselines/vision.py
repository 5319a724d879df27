"""Optical flow with clustering, and LBP-TOP."""

import cv2
import numpy as np
from scipy import ndimage
from sklearn.cluster import KMeans
from sklearn.mixture import GaussianMixture

# Made once, it keeps its buffers from one pair to the next.
DIS = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)


def dis_flow(pair):
    """OpenCV's dense inverse search flow, of shape (rows, cols, 2)."""
    first, second = map(np.ascontiguousarray, pair)
    return DIS.calc(first, second, None)


def horn_schunck(pair, smoothness=15.0, iterations=200):
    """Horn and Schunck's flow, of shape (rows, cols, 2), between blurred frames."""
    first, second = ndimage.gaussian_filter(pair.astype(float), (0, 2.75, 2.75))
    down, right = np.gradient((first + second) / 2)
    gradient = np.stack([right, down])
    denominator = smoothness + (gradient**2).sum(axis=0)
    flow = np.zeros_like(gradient)
    for _ in range(iterations):
        local_mean = ndimage.uniform_filter(flow, (1, 3, 3))
        residual = (gradient * local_mean).sum(axis=0) + second - first
        flow = local_mean - gradient * residual / denominator
    return np.moveaxis(flow, 0, -1)


def mixture_labels(flow, count):
    """Label flow by a Gaussian mixture, fitted to every fourth row and column."""
    mixture = GaussianMixture(count, random_state=0)
    mixture.fit(flow[::4, ::4].reshape(-1, 2))
    labels = mixture.predict(flow.reshape(-1, 2))
    return labels.reshape(flow.shape[:2])


def flow_kmeans(pair, count):
    """Label a pair by k-means on its blurred flow, change and normal speed.

    The centres are fitted to every fourth row and column.
    """
    first, second = pair.astype(np.float32)
    change = np.abs(second - first)
    slope = np.hypot(*np.gradient(first))
    normal_speed = change / (slope + 2)
    channels = [dis_flow(pair), np.log1p(change), np.log(normal_speed + 0.02)]
    features = cv2.GaussianBlur(np.dstack(channels), (0, 0), 4)
    sample = features[::4, ::4].reshape(-1, 4)
    # K-means does not depend on the origin, so scaling is enough.
    scales = 1 / (sample.std(axis=0) + 1e-9)
    clusters = KMeans(count, random_state=0).fit(sample * scales)
    labels = clusters.predict(features.reshape(-1, 4) * scales)
    return labels.reshape(first.shape)


def flow_kmeans_by_pair(frames, count):
    """Those labels for each pair of a clip."""
    pairs = [frames[t : t + 2] for t in range(len(frames) - 1)]
    return np.array([flow_kmeans(pair, count) for pair in pairs])


def activity_threshold(frames):
    """Label a clip by Otsu's threshold on its blurred mean of log(1 + |change|)."""
    changes = np.abs(np.diff(frames.astype(np.float32), axis=0))
    activity = cv2.GaussianBlur(np.log1p(changes).mean(axis=0), (0, 0), 4)
    levels = cv2.normalize(activity, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    _, labels = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)
    return labels


def lbp_top(clip):
    """Local binary patterns on three orthogonal planes.

    The result holds the square roots of each plane's histogram of 8-neighbour codes.
    """
    ring = [(-1, -1), (-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0), (1, 1)]
    inside = np.s_[1:-1, 1:-1, 1:-1]
    parts = []
    for plane in ((1, 2), (0, 2), (0, 1)):
        codes = np.zeros(clip[inside].shape, int)
        for bit, step in enumerate(ring):
            at_least_as_bright = np.roll(clip, step, plane) >= clip
            codes += at_least_as_bright[inside] << bit
        histogram = np.bincount(codes.ravel(), minlength=256) / codes.size
        parts.append(np.sqrt(histogram))
    return np.concatenate(parts)
