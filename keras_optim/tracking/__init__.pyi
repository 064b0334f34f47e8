from .callback.logger import MLflowLogger as MLflowLogger
from .diagnosis.findings import Finding as Finding
from .diagnosis.report import Diagnosis as Diagnosis
from .diagnosis.report import diagnose as diagnose
from .store.client import Store as Store
from .store.series import Series as Series
from .store.uri import TrackingError as TrackingError
