from .bart.estimators import BARTClassifier as BARTClassifier
from .bart.estimators import BARTRegressor as BARTRegressor
from .comparison.run import compare as compare
from .data.reading import read_table as read_table
from .errors import InputError as InputError
from .gate.fitting import fit_gate as fit_gate
from .gate.gate import ReviewGate as ReviewGate
from .gate.gate import gated_predict as gated_predict
from .storage.loading import load as load

__version__: str
