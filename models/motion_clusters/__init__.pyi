from .published import Published as Published
from .segmentation import Layers as Layers
from .segmentation import segment as segment
from .segmentation import stream as stream
from .synthetic import crossing_figures as crossing_figures
