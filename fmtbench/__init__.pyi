# Every public name. `__init__.py` reads this file, and imports each on first use.

from . import transforms as transforms
from .compat.folder import DatasetFolder as DatasetFolder
from .compat.folder import ImageFolder as ImageFolder
from .compat.loader import DataLoader as DataLoader
from .conversion.convert import convert as convert
from .conversion.transaction import Conversion as Conversion
from .core.errors import DatasetError as DatasetError
from .core.errors import Error as Error
from .core.errors import SourceError as SourceError
from .core.errors import StorageError as StorageError
from .core.errors import UnsupportedError as UnsupportedError
from .core.errors import UsageError as UsageError
from .core.errors import WorkerError as WorkerError
from .core.schema import Field as Field
from .dataset.base import Dataset as Dataset
from .dataset.concat import concat as concat
from .dataset.opening import open as open
from .dataset.splitting import split as split
from .dataset.subset import subset as subset
from .loading.loader import BatchInfo as BatchInfo
from .loading.loader import Loader as Loader
from .loading.order.buckets import BucketSampler as BucketSampler
from .loading.order.pairs import Pairs as Pairs
from .loading.order.samplers import ClassBalancedSampler as ClassBalancedSampler
from .loading.order.samplers import PKSampler as PKSampler
from .loading.order.samplers import WeightedSampler as WeightedSampler
from .loading.padding import Pad as Pad
from .loading.pipeline import Stats as Stats
from .loading.reuse.cache import Cache as Cache
from .loading.reuse.settings import Reuse as Reuse
from .transforms.lazy import imread as imread
from .transforms.libraries.fusing import fuse as fuse

__version__: str
