"""Which tests `make test` runs, and which are left to `make test-full`. Without `--tier`, pytest runs all it is given.

A key is a file below `tests/`, or `file::function`, which counts before its file. A value is a number of cases for each
function: a test without parameters has one.
"""

import collections
import hashlib

ALL = None

# How many cases the quick tier runs. It runs all cases of a test that is not listed.
QUICK = {
    "actions/test_observers.py::test_the_record_of_two_launches": 0,
    "actions/test_summary.py": 1,
    "checkpoint/test_buckets.py": 0,
    "checkpoint/test_buckets.py::test_a_follower_sees_new_steps": 1,
    "checkpoint/test_exports.py": 1,
    "checkpoint/test_exports.py::test_a_new_process_gets_the_outputs_of_the_evaluation": 0,
    "checkpoint/test_faults.py": 1,
    "checkpoint/test_keeping.py": 1,
    "checkpoint/test_files.py": 2,
    "checkpoint/test_foreign.py": 1,
    "checkpoint/test_foreign.py::test_an_nnx_state_gives_weights_and_statistics": 0,
    "checkpoint/test_foreign.py::test_the_layout_of_maxtext": 0,
    "checkpoint/test_forks.py": 1,
    "checkpoint/test_gcs.py": 1,
    "checkpoint/test_processes.py": 0,
    "checkpoint/test_processes.py::test_sigkill_during_a_save": 1,
    "checkpoint/test_relaunch.py": 1,
    "checkpoint/test_resume.py": 1,
    "differential/test_draws.py": 4,
    "differential/test_draws.py::test_rare_combinations": 0,
    "distributed/test_jobs.py": 0,
    "models/test_libraries.py": 3,
    "models/test_lora.py": 2,
    "models/test_master_weights.py": 1,
    "models/test_variables.py": 2,
    "models/test_wrappers.py": 1,
    "partition/test_explicit.py": 0,
    "partition/test_explicit.py::test_without_the_option_the_error_names_it": 1,
    "partition/test_late_sums.py": 0,
    "partition/test_late_sums.py::test_each_partitioner_with_whole_weights": 1,
    "partition/test_memory_options.py": 1,
    "partition/test_memory_options.py::test_each_conforms": 0,
    "partition/test_meshes.py": 1,
    "partition/test_meshes.py::test_a_checkpoint_is_not_tied_to_its_devices": 0,
    "partition/test_meshes.py::test_constraints_embeddings_and_dropout_on_an_explicit_mesh": 0,
    "partition/test_meshes.py::test_mistakes": ALL,
    "partition/test_own_partitioner.py::test_a_placement_passes_the_check": 0,
    "partition/test_own_partitioner.py::test_the_check_passes": 0,
    "partition/test_padding.py": 1,
    "partition/test_padding.py::test_a_loss_gives_the_update_of_one_device": 0,
    "partition/test_padding.py::test_a_router_may_sort_the_rows_of_its_device": 0,
    "partition/test_parallel_examples.py": 0,
    "partition/test_rows_and_layouts.py": 1,
    "partition/test_rows_and_layouts.py::test_a_run_on_sharded_batches_resumes_exactly": 0,
    "partition/test_rows_and_layouts.py::test_stages_on_different_devices_train_and_resume": 0,
    "recovery/test_bad_states.py": 0,
    "recovery/test_bad_states.py::test_a_last_step_that_makes_the_weights_infinite": 1,
    "recovery/test_bad_states.py::test_an_optimizers_overflow_is_raised": 1,
    "recovery/test_bad_states.py::test_no_good_checkpoint_gives_way_to_a_bad_one": 1,
    "recovery/test_restarts.py": 0,
    "recovery/test_restarts.py::test_the_watchdog_allows_for_compiling": 1,
    "recovery/test_rollback.py": 1,
    "recovery/test_rollback.py::test_a_kill_after_any_write_of_the_rollback": 0,
    "recovery/test_rollback.py::test_after_too_many_the_run_stops_with_its_last_good_state": 0,
    "recovery/test_rollback.py::test_an_early_spike_is_left_out_also_across_a_save": 0,
    "recovery/test_rollback.py::test_an_epoch_ends_where_the_twins_does": 0,
    "run/test_own_loop.py::test_interruptions_anywhere_change_nothing": 1,
    "step/test_added_losses.py": 1,
    "step/test_embedding.py": 0,
    "step/test_embedding.py::test_a_step_on_a_mesh_under_a_transformation": 1,
    "step/test_embedding.py::test_references_in_a_state_are_refused": 1,
    "step/test_embedding.py::test_replicas_make_the_update_of_the_whole_batch": 1,
    "step/test_embedding.py::test_replicated_weights_without_axis_name_are_refused": 1,
    "step/test_existing_updates.py": 1,
    "step/test_gradient_fn.py::test_a_loss_that_no_row_has_alone_is_not_taken_for_a_mask": 0,
    "step/test_gradient_fn.py::test_a_private_sweep_takes_an_empty_batch": 0,
    "step/test_gradient_fn.py": 1,
    "step/test_microbatches.py": 1,
    "step/test_microbatches.py::test_each_librarys_batch_norm_and_dropout_train": 0,
    "step/test_microbatches.py::test_in_a_sweep_and_beside_another_model": 0,
    "step/test_microbatches.py::test_in_loops_with_a_bad_batch_and_short_ones": 0,
    "step/test_microbatches.py::test_the_layers_of_each_library": 0,
    "step/test_microbatches.py::test_under_wrappers": 0,
    "step/test_multi.py::test_each_keeps_its_sharding_and_its_precision": 0,
    "step/test_multi.py::test_resume_best_export_and_a_follower": 0,
    "step/test_optax.py": 4,
    "step/test_optax.py::test_also_when_frozen_and_in_microbatches": 1,
    "step/test_optax.py::test_a_plateau_is_driven_by_the_evaluation_and_resumes": 0,
    "step/test_own_code.py": 2,
    "step/test_recipes.py": 1,
    "step/test_recipes.py::test_everything_at_once_resumes_bit_equal": 0,
    "step/test_stages.py": 1,
    "step/test_stages.py::test_a_run_of_two_stages_resumes_in_either": 0,
    "step/test_updates.py": 1,
    "step/test_vmap.py": 1,
    "step/test_vmap.py::test_a_resume_is_exact_and_each_member_is_logged": 0,
    "step/test_vmap.py::test_members_are_spread_over_devices": 0,
    "step/test_vmap.py::test_a_member_that_only_skips_is_left_behind_also_across_a_resume": 0,
    "step/test_vmap.py::test_members_may_differ_by_their_dropout_alone": 0,
    "step/test_vmap.py::test_models_that_skip_in_turns_have_not_diverged": 0,
    "step/test_vmap.py::test_the_run_fails_once_all_have_diverged": 0,
    "test_comparable.py": 1,
    "test_copies.py": 1,
    "test_copies.py::test_a_copy_of_a_loop_that_has_run_trains_alike": 0,
    "test_copies.py::test_a_run_with_a_model_metrics_and_a_plateau": 0,
    "test_copies.py::test_an_outer_loop_goes_on_in_the_middle_of_its_data": 0,
    "test_copies.py::test_another_process_goes_on_bit_for_bit": 0,
    "test_debug.py": 2,
    "test_debug.py::test_the_compilation_cache_serves_the_next_launch": 0,
    "test_exact_data.py": 2,
    "test_exact_logs.py": 2,
    "test_examples.py": 0,
    "test_examples.py::test_plain_functions": 1,
    "test_harvest.py": 2,
    "test_in_place.py": 2,
    "test_manual.py::test_a_page_prints_what_it_shows": 0,
    "test_nn.py": 1,
    "test_nn.py::test_flax_layers_train_in_a_step": 0,
    "test_notebooks.py": 0,
    "test_outer_loop.py::test_results_do_not_depend_on_loop_lengths_or_actions": 2,
    "test_package.py::test_a_short_soak": 0,
    "test_package.py::test_a_short_soak_with_repairs": 0,
    "test_package.py::test_the_accelerator_benchmark_runs_small_on_a_cpu": 0,
    "test_plan.py::test_a_state_of_six_terabytes_from_the_command_line": 0,
    "test_prefetch.py::test_a_forked_process_is_told_that_the_thread_is_gone": 0,
    "test_prefetch.py::test_a_script_ends_cleanly_while_the_thread_reads": 0,
    "test_release.py::test_an_unbroken_run_ends_as_it_did_in_the_release": 0,
    "test_release.py::test_an_unbroken_run_ends_like_the_stored_one": 0,
    "test_release.py::test_the_same_cuts_resume_exactly_today": 0,
    "test_running_ahead.py::test_a_run_far_ahead_is_the_run_of_single_steps": 2,
    "test_secrets.py::test_no_byte_of_two_launches_holds_one": 0,
    "test_serving.py::test_a_fresh_process_gives_the_same_predictions": 0,
    "test_testing.py": 1,
    "test_testing.py::test_check_model_passes_sound_ones": 0,
    "test_testing.py::test_check_resume": 0,
    "test_testing.py::test_sound_partitioners_pass": 0,
    "test_together.py": 0,
    "trace/test_changes.py": 1,
    "trace/test_diff.py": 1,
}

# The large matrices: how many of the other cases the full tier runs. `--seed` draws them, and `--seed all` takes all.
SAMPLED = {
    "checkpoint/test_buckets.py": 1,
    "checkpoint/test_exports.py::test_a_new_process_gets_the_outputs_of_the_evaluation": 1,
    "checkpoint/test_faults.py::test_each_operation_fails_once_and_for_good": 6,
    "checkpoint/test_forks.py::test_a_fork_can_cool_a_constant_rate_down": 1,
    "checkpoint/test_resume.py::test_the_data_goes_on_where_it_was": 7,
    "differential/test_draws.py::test_a_run_equals_the_plain_loop": 6,
    "distributed/test_jobs.py::test_an_error_in_one_process_ends_all": 1,
    "models/test_lora.py::test_any_use_of_a_weight_has_the_value_and_the_gradient_of_the_sum": 6,
    "partition/test_explicit.py": 1,
    "partition/test_late_sums.py": 2,
    "partition/test_memory_options.py::test_each_conforms": 1,
    "partition/test_memory_options.py::test_each_equals_one_device_and_resumes_under_the_others": 3,
    "partition/test_meshes.py::test_training_equals_that_on_one_device": 2,
    "partition/test_own_partitioner.py::test_the_check_passes": 1,
    "partition/test_padding.py": 4,
    "partition/test_parallel_examples.py": 1,
    "recovery/test_restarts.py::test_a_hang_ends_the_process_and_the_run_goes_on_exactly": 2,
    "recovery/test_rollback.py::test_a_kill_after_any_write_of_the_rollback": 1,
    "recovery/test_rollback.py::test_an_epoch_ends_where_the_twins_does": 2,
    "recovery/test_rollback.py::test_any_rollbacks_in_any_order": 4,
    "recovery/test_rollback.py::test_spikes": 3,
    "step/test_embedding.py": 2,
    "step/test_existing_updates.py::test_it_is_fused_saved_and_resumed": 2,
    "step/test_microbatches.py::test_under_wrappers": 3,
    "step/test_optax.py::test_an_optimizer_equals_its_own_loop": 14,
    "step/test_stages.py::test_a_run_of_two_stages_resumes_in_either": 1,
    "step/test_vmap.py::test_a_member_equals_a_run_of_its_own": 1,
    "test_copies.py": 2,
    "test_exact_logs.py::test_a_row_covers_all_steps_since_the_last": 5,
    "test_harvest.py::test_random_nestings_agree_with_plain_python": 4,
    "test_package.py::test_a_short_soak": 1,
    "test_testing.py::test_broken_partitioners_are_caught": 2,
}


def select(test_ids, tier, seed, most_cases=ALL):
    """Returns the ids of the tests to run. The quick tier is the same for every seed."""
    by_function = collections.defaultdict(list)
    for test_id in test_ids:
        by_function[test_id.removeprefix("tests/").partition("[")[0]].append(test_id)
    selected = set()
    for function, cases in by_function.items():
        selected.update(draw(_of_tier(function, cases, tier, seed), most_cases, seed))
    return selected


def draw(cases, count, seed):
    """Returns `count` of the cases, by their names alone, so that all workers agree."""
    if seed == "all":
        return list(cases)
    return sorted(cases, key=lambda case: hashlib.sha256(f"{seed} {case}".encode()).digest())[:count]


def _of_tier(function, cases, tier, seed):
    if tier is None:
        return cases
    quick = draw(cases, _count(QUICK, function), "quick")
    if tier == "quick":
        return quick
    return draw([case for case in cases if case not in quick], _count(SAMPLED, function), seed)


def _count(table, function):
    file = function.partition("::")[0]
    return table.get(function, table.get(file, ALL))
