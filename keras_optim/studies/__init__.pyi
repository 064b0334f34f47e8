from .api import ablate as ablate
from .api import compare as compare
from .errors import StudyError as StudyError
from .figures import STYLE as STYLE
from .plan import Plan as Plan
from .problem import Problem as Problem
from .result import Result as Result
from .result import load as load
