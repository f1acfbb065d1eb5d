from .api.bench import bench as bench
from .api.bisect import bisect as bisect
from .api.build import build as build
from .api.check import check as check
from .api.compare import compare as compare
from .api.extract import extract as extract
from .api.options import Progress as Progress
from .api.profile import profile as profile
from .api.reduce import reduce as reduce
from .api.tune import tune as tune
from .capture.tables import Capture as Capture
from .capture.tables import read_capture as read_capture
from .core.errors import TilegaugeError as TilegaugeError
from .frontends.mlir_file import Mlir as Mlir
from .frontends.ops.attention import Attention as Attention
from .frontends.ops.convolution import Conv1d as Conv1d
from .frontends.ops.convolution import Conv2d as Conv2d
from .frontends.ops.convolution import Conv3d as Conv3d
from .frontends.ops.matmul import Matmul as Matmul
from .frontends.ops.row_ops import LayerNorm as LayerNorm
from .frontends.ops.row_ops import Softmax as Softmax
from .records.result import Interrupted as Interrupted
from .records.result import Result as Result
from .records.result import load as load

__version__: str
from .api.load_model import load_model as load_model
from .runtime.loader import Unsupported as Unsupported
