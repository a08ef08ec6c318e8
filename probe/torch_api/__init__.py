"""Every use of torch's private API. tests/integration/test_torch_api.py checks each assumption."""

# ruff: noqa: F401
from .autograd import (
    Node,
    has_hooked_tensors,
    hides_saved_tensors,
    holds_saved_tensors,
    intercept_backward,
    is_in_backward,
    kind_of_node,
    next_node_number,
    node_number,
    numbers_nodes,
    running_node,
    saved_by,
    saved_unchecked,
)
from .compiler import (
    before_compiled_code,
    compiled_module,
    dynamo_graphs,
    has_compiled,
    is_compiling,
    keep_random_streams,
    load_compiler,
    replace_aot,
    replace_disable,
    suppresses_errors,
    uncompiled,
    when_compiler_loads,
)
from .devices import (
    autocast_types,
    autocasting,
    count_no_gpus,
    fetch,
    is_capturing,
    is_on_host,
    leave_memory_unfilled,
    load_on_cpu,
    may_round_products,
    pin_cudnn,
)
from .dispatching import DISPATCH, dispatcher
from .files import map_archive_paths
from .hooks import DefaultHooks, OpenHooks, wrap_checkpoint_hooks, wrap_own_hooks
from .modes import (
    aside,
    has_dispatch_mode,
    has_open_contexts,
    in_transform,
    is_eager,
    is_entered,
    is_observed,
    keep_fast_paths,
    mode_count,
    open_modes,
    outside_transforms,
    remove_mode,
    top_mode,
    unobserved,
    watch_jvp,
)
from .ranks import replace_reducer
from .references import ByIdentity, Reference, allow_swaps, strongly, weakly
from .sharding import trained_as, watch_gathering
from .tensors import (
    ByStorage,
    address,
    base_of,
    has_bits,
    has_values,
    is_lazy,
    is_plain,
    is_sparse,
    is_traced,
    is_wrapper,
    parts,
    storage_identities,
    unwrapped,
    version,
)
from .training import (
    GRAD_SCALER,
    call_after,
    call_before,
    disable_grad_scalers,
    is_still_scaled,
    is_training,
    module_depth,
    module_members,
    modules_in,
    named_weights_in,
    own_buffers,
    own_children,
    own_parameters,
    plain_attributes,
    scale_without_gradients,
    skips_step,
    step_depth,
    watch_buffer_broadcast,
    watch_modules,
    watch_registration,
    watch_schedulers,
    watch_steps,
    weights_in,
)
