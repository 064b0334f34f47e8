from .logger import MLflowLogger as MLflowLogger
from .series import Series as Series
from .store import Store as Store
from .uri import TrackingError as TrackingError
