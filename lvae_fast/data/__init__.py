"""The one door for data: from whatever users hold to batches, and results back to that form.

A model's `Schema` has a `Form` for x and one for y. `Schema.open` turns a call's arguments into
`Inputs`, or for a DataLoader into a `Stream`, and both give their rows as chunks of `Data`.
"""

from .batch import Data, are_tensors, is_encoded
from .fingerprint import Fingerprint
from .forms import Form, Numbers
from .images import Images
from .inputs import Inputs
from .labels import Attributes, Labels
from .loaders import Stream
from .schema import Schema
from .table import Table

__all__ = [
    "Attributes",
    "Data",
    "Fingerprint",
    "Form",
    "Images",
    "Inputs",
    "Labels",
    "Numbers",
    "Schema",
    "Stream",
    "Table",
    "are_tensors",
    "is_encoded",
]
