from .fields import comparison as comparison
from .fields import couplings as couplings
from .fields import field as field
from .fields import traces as traces
from .laws import histogram as histogram
from .video import changes as changes
from .video import flow as flow
from .video import overlay as overlay
