"""The enumerations of the public interface, with PyDirectML's names."""

from enum import Enum, Flag, auto


class TensorDataType(Enum):
    UNKNOWN = "unknown"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BOOL = "bool"
    BFLOAT16 = "bfloat16"


class TensorFlags(Flag):
    NONE = 0
    OWNED_BY_DML = auto()


class ExecutionFlags(Flag):
    NONE = 0
    ALLOW_HALF_PRECISION_COMPUTATION = auto()
    DISABLE_META_COMMANDS = auto()
    DESCRIPTORS_VOLATILE = auto()


class TensorPolicy(Enum):
    default = auto()
    interleaved_channel = auto()


class ConvolutionMode(Enum):
    CONVOLUTION = auto()
    CROSS_CORRELATION = auto()


class ConvolutionDirection(Enum):
    FORWARD = auto()
    BACKWARD = auto()


class PaddingMode(Enum):
    CONSTANT = auto()
    EDGE = auto()
    REFLECTION = auto()
    SYMMETRIC = auto()
    WRAP = auto()


class InterpolationMode(Enum):
    NEAREST_NEIGHBOR = auto()
    LINEAR = auto()
    CUBIC = auto()


class RecurrentNetworkDirection(Enum):
    FORWARD = auto()
    BACKWARD = auto()
    BIDIRECTIONAL = auto()


class OutputOptions(Enum):
    Both = auto()
    Sequence = auto()
    Single = auto()


class DepthSpaceOrder(Enum):
    DEPTH_COLUMN_ROW = auto()
    COLUMN_ROW_DEPTH = auto()


class AxisDirection(Enum):
    INCREASING = auto()
    DECREASING = auto()


class ReduceFunction(Enum):
    ARGMAX = auto()
    ARGMIN = auto()
    AVERAGE = auto()
    L1 = auto()
    L2 = auto()
    LOG_SUM = auto()
    LOG_SUM_EXP = auto()
    MAX = auto()
    MIN = auto()
    MULTIPLY = auto()
    SUM = auto()
    SUM_SQUARE = auto()


class MatrixTransform(Enum):
    NONE = auto()
    TRANSPOSE = auto()


class OperatorType(Enum):
    """What a `FusedActivation` applies. `INVALID` means no activation."""

    INVALID = auto()
    ACTIVATION_CELU = auto()
    ACTIVATION_ELU = auto()
    ACTIVATION_GELU = auto()
    ACTIVATION_HARD_SIGMOID = auto()
    ACTIVATION_HARD_SWISH = auto()
    ACTIVATION_IDENTITY = auto()
    ACTIVATION_LEAKY_RELU = auto()
    ACTIVATION_LINEAR = auto()
    ACTIVATION_PARAMETRIC_SOFTPLUS = auto()
    ACTIVATION_RELU = auto()
    ACTIVATION_SCALED_ELU = auto()
    ACTIVATION_SCALED_TANH = auto()
    ACTIVATION_SHRINK = auto()
    ACTIVATION_SIGMOID = auto()
    ACTIVATION_SOFTPLUS = auto()
    ACTIVATION_SOFTSIGN = auto()
    ACTIVATION_SWISH = auto()
    ACTIVATION_TANH = auto()
    ACTIVATION_THRESHOLDED_RELU = auto()
    # These need more than one element, so they cannot be fused activations.
    ACTIVATION_HARDMAX = auto()
    ACTIVATION_LOG_SOFTMAX = auto()
    ACTIVATION_PARAMETERIZED_RELU = auto()
    ACTIVATION_SOFTMAX = auto()
