from . import claims as claims
from . import strategies as strategies
from .engine_laws import check_engine as check_engine
from .family_laws import check_family as check_family
from .laws import LawViolation as LawViolation
from .model_laws import check_model as check_model
