from .fields import comparison as comparison
from .fields import couplings as couplings
from .fields import field as field
from .fields import histogram as histogram
from .fields import traces as traces
from .video import changes as changes
from .video import flow as flow
from .video import overlay as overlay
