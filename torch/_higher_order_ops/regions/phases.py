"""Inductor's settings, by the phase that first reads them. See Note [Life of a region]."""

from __future__ import annotations

import enum
from typing import Any, TYPE_CHECKING


if TYPE_CHECKING:
    from collections.abc import Mapping


class Phase(enum.Enum):
    # A region's settings are in force in these.
    TRACING = enum.auto()
    PASSES = enum.auto()
    LOWERING = enum.auto()
    CODEGEN = enum.auto()
    # The generated module builds its C++ kernels when it is loaded, so the code carries these.
    LOADING = enum.auto()
    # Read outside any region, or nowhere. A region that sets one gets a warning.
    ELSEWHERE = enum.auto()
    # Read for the whole graph, which a region cannot differ from. It gets an error.
    WHOLE_GRAPH = enum.auto()


# For settings that keep results right rather than make them fast, the value that does so.
_SAFE_VALUES = {
    "triton.cudagraphs": False,
    "deterministic": True,
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "force_same_precision": True,
    "use_fast_math": False,
    "cpp.enable_unsafe_math_opt_flag": False,
}


def safeguards(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that must hold even if their region is inlined."""
    return {
        key: value for key, value in _SAFE_VALUES.items() if settings.get(key) == value
    }


def phase_of(key: str) -> Phase | None:
    """Return None for a setting that the table lacks, which a test rules out for each release."""
    prefixes = (phase for prefix, phase in _BY_PREFIX.items() if key.startswith(prefix))
    return _BY_NAME.get(key) or next(prefixes, None)


# The settings of all supported releases. A star stands for any ending.
_TABLE = {
    Phase.TRACING: """
        coordinate_descent_tuning decompose_shard_dim_alltoall emulate_precision_casts
        enable_auto_functionalized_v2 fallback_embedding_bag_byte_unpack triton.decompose_sort_ops
    """,
    Phase.PASSES: """
        _collective.* _fuse_ddp_bucket_size _fuse_ddp_communication _fuse_ddp_communication_passes
        _micro_pipeline_tp add_pre_grad_passes align_random_eager apply_gumbel_max_trick
        aten_distributed_optimizations.* auto_chunker.* b2b_gemm_pass bucket_all_gathers_bucket_mode
        bucket_all_gathers_fx bucket_all_gathers_fx_bucket_size_determinator bucket_all_reduces_fx
        bucket_all_reduces_fx_bucket_size_determinator bucket_reduce_scatters_bucket_mode
        bucket_reduce_scatters_fx bucket_reduce_scatters_fx_bucket_size_determinator
        builtin_candidates
        disabled_builtin_candidates cpp.enable_concat_linear cpp.enable_cpu_flash_attention_decomposition
        cpp.enable_grouped_gemm_template cpp.weight_prepack cpu_gpu_bw custom_partitioner_fn dce
        dedup_reduce_scatters disabled_passes efficient_conv_bn_eval_fx_passes
        enable_linear_binary_folding force_fuse_int_mm_with_mul force_shape_pad
        fx_passes_numeric_check is_predispatch joint_custom_post_pass joint_custom_pre_pass
        joint_graph_constant_folding keep_addmm_fused_for_half_dtypes layout_optimization
        max_autotune max_autotune_gemm max_autotune_gemm_backends max_pointwise_cat_inputs numerics
        online_softmax optimize_scatter_upon_const_tensor partitioned_scatter_enabled
        partitioned_scatter_force partitioned_scatter_fp32_accumulation
        partitioned_scatter_max_partitions partitioned_scatter_memory_budget
        partitioned_scatter_min_contention_ratio partitioned_scatter_min_index_size
        partitioned_scatter_min_partitions partitioned_scatter_non_model_floor_bytes pattern_matcher
        permute_fusion pipeline_max_autotune_gemm post_grad_custom_post_pass
        post_grad_custom_pre_pass post_grad_fusion_options pre_grad_custom_pass
        pre_grad_fusion_options reinplace_scatter_chain_threshold reinplace_whenever_possible
        remove_pre_grad_passes reorder_for_compute_comm_overlap reorder_for_locality
        reorder_for_locality_in_training shape_padding test_configs.assume_bucketing_reduces_latency
        use_joint_graph_passes use_post_grad_passes use_pre_grad_passes var_std_reduction_dedup
    """,
    Phase.LOWERING: """
        custom_op_tuning_stored_only cuda.cutlass_* cuda.enable_caching_codegen xpu.cutlass_*
        xpu.enable_caching_codegen
        _realize_acc_reads_threshold_default _realize_opcount_threshold_default alignment_asserts
        always_keep_tensor_constants assert_indirect_indexing assume_32bit_indexing
        assume_aligned_inputs assume_unaligned_fallback_output autoheuristic_collect
        autoheuristic_collect.* autoheuristic_log_path autoheuristic_use autoheuristic_use.*
        autotune_cudagraph_benchmarking autotune_cudagraph_benchmarking_iters autotune_in_subproc
        autotune_multi_device autotune_num_choices_displayed avoid_32bit_indexing_guards
        batch_invariant benchmark_epilogue_fusion benchmark_kernel benchmark_template_fusion
        bmm_shared_a cache_sdpa_constraint can_inplace_pad_graph_input
        cat_fuse_computed_input_copies collective_benchmark_nruns collective_benchmark_timeout
        combo_kernel_foreach_dynamic_shapes compile_worker_mode comprehensive_padding
        compute_all_bounds conv_1x1_as_mm cpp.dynamic_threads cpp.fallback_scatter_reduce_sum
        cpp.threads cpp.use_two_step_variance_threshold cpu_backend
        cuda.autotune_tunableop_dynamic_dims_wildcard cuda.nvgemm_max_profiling_configs cuda_backend
        cutedsl_enable_autotuning cutlass.* debug_index_asserts debug_ir_traceback
        delay_realize_cheap_outputs developer_warnings disable_cpp_codegen
        do_not_emit_runtime_assertions emulate_precision_casts_on_saved_tensors
        enable_caching_generated_triton_templates epilogue_fusion
        epilogue_fusion_user_defined_triton_kernel external_matmul fallback_by_default
        flydsl_enable_autotuning force_layout_optimization force_pointwise_cat force_same_precision
        implicit_fallbacks inductor_choices_class inductor_default_autotune_rep
        inductor_default_autotune_warmup inplace_padding lookup_table.* loop_ordering_after_fusion
        max_autotune_conv_backends max_autotune_conv_bwd_input_backends
        max_autotune_conv_bwd_weight_backends max_autotune_flex_search_space
        max_autotune_gemm_min_sms max_autotune_gemm_search_space
        max_autotune_prune_choices_based_on_shared_mem max_autotune_report_choices_stats
        max_autotune_subproc_result_timeout_seconds max_complex_pointwise_cat_inputs min_num_split
        multi_kernel_hints nvgemm_max_profiling_configs nvgemm_pdl nvgemm_supplement_configs
        nvgemm_swap_ab pad_channels_last pad_dynamic_shapes pad_outputs padding_alignment_bytes
        padding_stride_threshold precompilation_timeout_seconds profile_bandwidth
        profile_bandwidth_output profile_bandwidth_with_do_bench_using_profiling prologue_fusion
        realize_acc_reads_size_threshold realize_acc_reads_threshold
        realize_broadcast_reuse_threshold realize_cpu_acc_reads_threshold
        realize_cpu_opcount_threshold realize_opcount_threshold realize_opusers_threshold
        realize_reads_threshold remote_gemm_autotune_cache rocm.arch rocm.ck_dir
        rocm.ck_supported_arch rocm.contiguous_threshold rocm.n_max_profiling_configs rocm.origami
        rocm.origami_topk scalar_asserts split_reductions strict_output_strides strict_signed_zero
        test_configs.autotune_choice_desc_regex test_configs.autotune_choice_name_regex
        test_configs.distort_benchmarking_result test_configs.force_custom_op_decomposition
        test_configs.force_no_impl_grouping test_configs.max_flex_configs
        test_configs.max_mm_configs test_configs.track_memory_lifecycle tpu_backend
        triton.autotune_cublasLt triton.autotune_with_sample_inputs triton.codegen_upcast_to_fp32
        triton.decompose_k_bmm_backends triton.decompose_k_max_k_per_split
        triton.decompose_k_threshold triton.enable_flex_tdm triton.enable_fp_fusion
        triton.enable_host_side_tma triton.enable_persistent_tma_matmul
        triton.enable_template_autows triton.enable_template_tma_store triton.enable_tlx_templates
        triton.enable_tma_load_for_template_epilogue triton.enable_xpu_mm_templates
        triton.mix_order_reduction triton.native_matmul triton.num_decompose_k_splits
        triton.persistent_reductions triton.split_reductions_as_grid triton.tlx_mode
        triton.use_block_ptr triton.use_tensor_descriptor triton.use_two_step_variance_min_numel
        triton.use_two_step_variance_threshold triton_kernel_default_layout_constraint
        unbacked_symint_fallback unroll_reductions_threshold unsafe_skip_scalar_range_asserts
        use_experimental_benchmarker use_torch_profiler_benchmarker xpu_backend
    """,
    Phase.CODEGEN: """
        _post_fusion_custom_pass _pre_fusion_custom_pass _use_fp64_for_unbacked_floats
        aggressive_fusion alignment_asserts_inputs allow_buffer_reuse annotate_training
        autotune_local_cache autotune_lookup_table autotune_remote_cache avoid_modular_indexing
        benchmark_combo_kernel benchmark_fusion bundled_autotune_remote_cache
        check_stack_no_cycles_TESTING_ONLY combo_kernel_allow_mixed_sizes
        combo_kernel_autotune_grouping combo_kernel_compile_time_autotune combo_kernel_max_distance
        combo_kernel_max_num_args combo_kernel_max_num_nodes combo_kernel_peak_memory_increase_gb
        combo_kernel_peak_memory_pct_threshold combo_kernel_per_subkernel_blocks combo_kernels
        combo_kernels_autotune combo_kernels_pointwise_only comment_origin
        constant_and_index_propagation coordinate_descent_check_all_directions
        coordinate_descent_search_radius cpp.descriptive_names cpp.enable_kernel_context_guard
        cpp.enable_kernel_profile cpp.enable_loop_tail_vec cpp.enable_tiling_heuristics
        cpp.force_inline_kernel cpp.gemm_cache_blocking cpp.gemm_max_k_slices
        cpp.gemm_thread_factors cpp.inject_log1p_bug_TESTING_ONLY cpp.inject_relu_bug_TESTING_ONLY
        cpp.max_horizontal_fusion_size cpp.min_chunk_size cpp.no_redundant_loops
        cpp.simd_horizontal_reduction cpp.sqrt_without_errno cpp.use_constexpr_for_int_array
        cpp.use_decompose_tanh cpp.use_small_dequant_buffer cpp.vec_exp_u20 cuda.arch debug_fusion
        deterministic distributed_max_autotune_gemm dynamic_scale_rblock eager_numerics.disable_ftz
        eager_numerics.division_rounding epilogue_fusion_first epilogue_fusion_with_atomic_add
        estimate_op_runtime expand_dimension_for_pointwise_nodes
        fusion_memory_timeline_peak_memory_increase_gb
        fusion_memory_timeline_peak_memory_pct_threshold generate_intermediate_hooks halide.*
        incremental_autotune incremental_autotune_max_dispatches incremental_autotune_reduction
        inplace_buffers inter_node_bw intra_node_bw keep_static_cubin_raw
        loop_index_inversion_in_fusion loop_reindexing_after_fusion
        max_autotune_allow_flexible_layouts max_autotune_pointwise max_autotune_reduction
        max_epilogue_benchmarked_choices max_fusion_buffer_group_pairwise_attempts max_fusion_size
        max_fusion_unique_io_buffers max_template_fusion_benchmarked_choices memory_planning
        memory_pool min_overlap_ratio mtia.* nan_asserts pick_loop_orders profile_bandwidth_regex
        profiler_mark_wrapper_call reorder_for_compute_comm_overlap_passes reorder_for_peak_memory
        reorder_for_peak_memory_debug reorder_for_peak_memory_preserve_collective_order
        rocm.ck_max_profiling_configs rocm.ck_tile_max_profiling_configs rocm.generate_test_runner
        rocm.kBatch_sweep rocm.rocm_home rocm.split_k_threshold rocm.use_preselected_instances
        run_jit_post_compile_hook runtime_estimations_mms_benchmark runtime_triton_nan_asserts
        score_fusion_memory_threshold size_asserts size_threshold_for_succ_based_strategy
        small_memory_access_threshold static_launch_user_defined_triton_kernels strict_pointwise
        strict_reduction strict_static_triton_launcher
        test_configs.force_extern_kernel_in_multi_template
        test_configs.force_filter_reduction_configs test_configs.raise_on_modular_indexing
        test_configs.runtime_triton_dtype_assert test_configs.runtime_triton_shape_assert
        test_configs.static_cpp_dtype_assert triton.autotune_pointwise
        triton.coalesce_tiling_analysis triton.cooperative_reductions triton.cudagraphs
        triton.debug_sync_graph triton.debug_sync_kernel triton.dense_indexing
        triton.descriptive_names triton.disallow_failing_autotune_kernels_TESTING_ONLY
        triton.divisible_by_16 triton.dynamic_disable_pipelining triton.emit_pointer_range_32
        triton.enable_pdl triton.force_cooperative_reductions triton.inject_relu_bug_TESTING_ONLY
        triton.max_tiles triton.min_split_scan_rblock triton.mix_order_reduction_allow_multi_stages
        triton.mix_order_reduction_autotune_split_size triton.mix_order_reduction_initial_xblock
        triton.mix_order_reduction_max_reads triton.mix_order_reduction_non_strict_mode
        triton.mix_order_reduction_split_size triton.multi_kernel triton.nested_reduction
        triton.prefer_nd_tiling triton.proton_group_by_sm triton.proton_output_dir
        triton.proton_per_cta_occupancy triton.proton_profiling triton.proton_split_invocations
        triton.scalar_accumulators triton.skip_l1_cache triton.sm100_outer_reduction_r0_block_8
        triton.spill_threshold triton.store_cubin triton.tile_reductions
        triton.tiling_prevents_pointwise_fusion triton.tiling_prevents_reduction_fusion
        triton.transpose_discontiguous_tensor_descriptor triton.unique_kernel_names
        triton.unique_user_kernel_names use_dce use_fast_math use_fast_triton_launcher
        use_launch_metadata_schema use_rand4x use_static_triton_launcher warn_mix_layout
        write_are_deterministic_algorithms_enabled xpu.cutlass_dir
    """,
    Phase.LOADING: """
        cpp.cxx cpp.enable_floating_point_contract_flag cpp.enable_unsafe_math_opt_flag
        cpp.extra_cflags cpp.extra_ldflags cpp.force_inline_welford cpp.march cpp.simdlen
        cpp.vec_isa_ok cpp_cache_precompile_headers test_configs.use_libtorch
    """,
    Phase.ELSEWHERE: """
        TYPE_CHECKING _conv_default_backends _partitioned_scatter_default _profile_var
        cuda.binary_remote_cache_force_write cuda.compile_opt_level cuda.enable_debug_info
        cuda.generate_test_runner cuda.upload_to_binary_remote_cache cuda.use_binary_remote_cache
        cuda.use_fast_math xpu.binary_remote_cache_force_write xpu.compile_opt_level
        xpu.enable_debug_info xpu.generate_test_runner xpu.upload_to_binary_remote_cache
        xpu.use_binary_remote_cache xpu.use_fast_math
        _cache_config_factory_keys _cache_config_ignore_prefix _cache_config_serializer
        _raise_error_for_testing _save_config_ignore always_complex_memory_overlap_TESTING_ONLY
        auto_compile_regions autotune_fallback_to_aten batch_fusion bw_outputs_user_visible
        compile_worker_wait_timeout compile_worker_watchdog_interval_seconds cuda.cuda_cxx
        cuda.enable_cuda_lto cuda.enable_ptxas_info cuda.version debug decompose_mem_bound_mm
        disable_padding_cpu disable_progress dynamic_counters eager_numerics.use_pytorch_libdevice
        enable_autograd_for_aot enabled_metric_tables file_lock_timeout
        force_disable_cudagraph_TESTING_ONLY global_cache_dir group_fusion hoist_from_regions
        is_nightly_or_source kernel_name_max_ops layout_opt_default log_tlparse
        max_autotune_subproc_graceful_timeout_seconds max_autotune_subproc_terminate_timeout_seconds
        mixed_mm_choice non_blocking_remote_cache_write pre_grad_pass_timing
        quiesce_async_compile_pool quiesce_async_compile_time reorder_prefetch_limit
        rocm.compile_opt_level rocm.flush_denormals rocm.is_debug rocm.print_kernel_resource_usage
        rocm.save_temps rocm.use_fast_math save_args search_autotune_cache selective_decompose
        sleep_sec_TESTING_ONLY split_cat_fx_passes static_weight_shapes strict_static_cuda_launcher
        test_configs.bisect_keep_custom_backend_for_inductor test_configs.bisect_pre_grad_graph
        test_configs.graphsafe_rng_func_ignores_fallback_random torchinductor_worker_logpath
        triton.debug_dump_kernel_inputs triton.fast_path_cudagraph_asserts
        triton.force_cudagraph_sync triton.force_cudagraphs_warmup tune_with_gradients
        triton.max_kernel_dump_occurrences triton.skip_cudagraph_warmup
        triton.slow_path_cudagraph_asserts triton_disable_device_detection
        unsafe_ignore_unsupported_triton_autotune_args unsafe_marked_cacheable_functions
        unsafe_skip_cache_dynamic_shape_guards use_mixed_mm use_static_cuda_launcher
        verbose_progress xpu.arch xpu.oneapi_root xpu.version
    """,
    Phase.WHOLE_GRAPH: """
        aot_inductor* benchmark_harness bundle_triton_into_fx_graph_cache compile_threads
        cpp_wrapper cpp_wrapper_* cudagraph_* custom_should_partition_ops fallback_random
        force_disable_caches freezing* fx_graph_* fx_wrapper graph_partition keep_output_stride
        trace.* triton.autotune_at_compile_time triton.cudagraph_*
        triton.reorder_for_reducing_graph_partitions worker_* wrap_inductor_compiled_regions
    """,
}
_BY_NAME = {name: phase for phase, names in _TABLE.items() for name in names.split()}
_BY_PREFIX = {
    name[:-1]: phase for name, phase in _BY_NAME.items() if name.endswith("*")
}
