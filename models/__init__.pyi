from . import motion_clusters as motion_clusters
from . import motion_texture as motion_texture
from .latent_field import LatentField as LatentField
from .motion_texture.model import MotionTexture as MotionTexture
from .potts import Potts as Potts
from .rainfall import Rainfall as Rainfall
from .wide_texture import WideTexture as WideTexture
