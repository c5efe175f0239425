"""Which kernels run a dense convolution: its geometry, shape, dtype, mode and card give a route.

The route follows from rules and never from a clock, so that runs repeat. The ops take it as given.
"""

from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

import torch

from zoo.ops.conv import dense, patches, pixel_runs, pointwise, spatial, stem, tiles, wide
from zoo.ops.conv.packing import Filters
from zoo.ops.conv.patches import Patches
from zoo.ops.conv.tiles import Tiling
from zoo.ops.image.activation import Activation
from zoo.ops.image.layout import padded, wants_gradient
from zoo.ops.image.pending import Pending
from zoo.ops.runtime import backend, card
from zoo.ops.runtime.backend import compute_dtype

#: With no more channels than this, a convolution's input is taken for a picture.
IMAGE_CHANNELS = 4
_REMAKE_FROM_GROWTH = 4
_ROUTES_KEPT = 4096


class Engine(Enum):
    STEM = "stem kernel"
    POINTWISE = "1×1 kernel"
    SPATIAL = "3×3 kernel"
    WIDE = "wide kernel"
    CUBLAS = "cuBLAS"
    CUDNN = "cuDNN"


class Epilogue(Enum):
    """What is done with the products as they are stored."""

    NONE = 0
    MOMENTS = 1  # A norm that trains follows.
    SCALED = 2  # Nothing, but a norm's scale is in the weight.
    RELU = 3  # A folded norm's shift, and a ReLU.
    ADD_RELU = 4  # The same with a shortcut.
    GELU = 5  # A bias and a GELU, if the route `applies_gelu`, and otherwise nothing.


class Route(NamedTuple):
    """The engine of each pass."""

    result: Engine
    input_gradient: Engine
    weight_gradient: Engine
    #: For the passes of the 1×1 kernels.
    forward_tiling: Tiling | None = None
    backward_tiling: Tiling | None = None
    #: What a picture is cut into first.
    patches: Patches | None = None
    #: Whether the backward pass can add to the gradient from the input's other readers.
    adds_gradients: bool = False
    #: Whether the result is so large and cheap that the backward pass had better make it again.
    remakes: bool = False
    #: Whether the wide kernel takes both passes, and the backward sums of the input's norm.
    between_norms: bool = False
    #: With more than 1, the layer is recast on runs of that many pixels, and routed again.
    run: int = 1
    applies_gelu: bool = False

    @property
    def holds_norms(self) -> bool:
        """Whether the 1×1 kernels take both passes, with the norms before and after inside."""
        return self.result is self.input_gradient is Engine.POINTWISE


_routes: dict[Hashable, Route] = {}


def choose(source: Pending, filters: Filters, epilogue: Epilogue = Epilogue.NONE) -> Route:
    x = source.x
    alone = source.settled and not source.shared
    if alone and epilogue not in (Epilogue.SCALED, Epilogue.ADD_RELU) and stem.takes(x, filters):
        return Route(Engine.STEM, Engine.STEM, Engine.STEM)
    if torch.compiler.is_compiling():
        return _decide(source, filters, epilogue)
    geometry = (filters.weights[0].shape, filters.outputs, *filters[1:])
    mode = (epilogue, _before(source), wants_gradient(x), wants_gradient(*filters.weights))
    dtype = compute_dtype(x)
    where = (card.of(x.device), backend.state(), tiles.MOST_BYTES, dense.has_products(dtype))
    sizes = (x.shape, spatial.FEWEST_PIXELS, pixel_runs.LEAST_WIDTH, wide.ANY_BATCH)
    reading = (source.activation, source.unmasked, source.shared)
    key = (geometry, sizes, x.dtype, dtype, mode, reading, where)
    route = _routes.get(key)
    if route is None:
        if len(_routes) >= _ROUTES_KEPT:
            _routes.clear()
        route = _routes[key] = _decide(source, filters, epilogue)
    return route


def _before(source: Pending) -> tuple[bool, bool, bool]:
    """The last fields of a `tiles.Layer`."""
    finishes = pointwise.finishes(source)
    return not source.settled, finishes, finishes and source.addend is not None


def _decide(source: Pending, filters: Filters, epilogue: Epilogue) -> Route:
    if epilogue is Epilogue.GELU and wide.applies_gelu(source, filters):
        return Route(Engine.WIDE, Engine.CUBLAS, Engine.CUBLAS, applies_gelu=True)
    x, outputs, size = source.x, padded(filters.outputs), list(filters.weights[0].shape[2:])
    dtype, stride, padding = compute_dtype(x), filters.stride, filters.padding
    is_image = x.shape[1] <= IMAGE_CHANNELS
    rectifies = epilogue in (Epilogue.RELU, Epilogue.ADD_RELU)

    after = epilogue is Epilogue.MOMENTS, epilogue is Epilogue.RELU
    layer, forward, backward = tiles.Layer(x, outputs, *after, *_before(source)), None, None
    if filters.pointwise and x.dtype == dtype and tiles.available(x):
        forward, backward = tiles.tilings(layer)
        if forward and backward:
            both = Engine.POINTWISE
            return Route(both, both, both, forward, backward, adds_gradients=True)
    grows = filters.pointwise and filters.outputs >= _REMAKE_FROM_GROWTH * filters.inputs
    # The 1×1 kernel's backward pass keeps the result anyway.
    remakes = grows and x.dtype == dtype and not backward and not torch.compiler.is_compiling()
    if is_image or not wants_gradient(*filters.weights):
        backward = None

    cuts, product = None, filters.pointwise
    given = is_image and source.settled and not wants_gradient(x)
    if given and stride[0] == stride[1] and epilogue is not Epilogue.ADD_RELU:
        cuts, forward = patches.choose(x, size, stride[0], padding), None
        product = cuts.taps(size) == [1, 1]
    library = Engine.CUBLAS if product and dense.has_products(dtype) else Engine.CUDNN
    passes = spatial.Passes() if cuts else spatial.passes(x, outputs, size, stride, padding)
    ours = wide.Passes() if is_image else wide.passes(source, filters, layer)

    def engine(tiling: Tiling | None, narrow: bool, other: Engine = library) -> Engine:
        return Engine.POINTWISE if tiling else Engine.SPATIAL if narrow else other

    plain = epilogue is not Epilogue.ADD_RELU
    other = Engine.WIDE if ours.result and plain else Engine.CUDNN if rectifies else library
    result = engine(forward, passes.result and plain, other)
    input_gradient = engine(backward, passes.input, Engine.WIDE if ours.input else library)
    masked = layer.finishes and source.activation is not Activation.NONE and x.dtype == dtype
    return Route(
        result,
        input_gradient,
        engine(backward, passes.weight),
        forward,
        backward,
        cuts,
        backward is not None or (library is Engine.CUBLAS and cuts is None),
        remakes,
        masked and layer.trains and result is input_gradient is Engine.WIDE,
        pixel_runs.length(source, filters),
    )
