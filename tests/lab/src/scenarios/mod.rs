//! The scenarios, in the order in which they run. Each starts on a node with no rule and no pod.

mod bench;
mod boots;
mod changes;
mod claims;
mod commands;
mod consumers;
mod deb;
mod dra;
mod dra_restarts;
mod dra_slices;
mod drives;
mod fleet;
mod gate;
mod gpus;
mod guards;
mod handover;
mod health;
mod holders;
mod manual;
mod migration;
mod nics;
mod package;
mod passthrough;
mod policies;
mod recovery;
mod restarts;
mod rules;
mod scale;
mod slices;
mod storage_guards;
mod stuck;
mod topology;
mod traffic;
mod upgrade;
mod variant;

use anyhow::Result;

use crate::lab::Lab;

/// The make target that runs a scenario. `make soak` runs those of `make test` too.
#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
pub(crate) enum Target {
    Test,
    Soak,
    Bench,
}

pub(crate) struct Scenario {
    pub(crate) name: &'static str,
    pub(crate) run: fn(&Lab) -> Result<()>,
    pub(crate) target: Target,
    /// The others have only the control plane, and simulated nodes.
    pub(crate) guest: bool,
}

macro_rules! scenarios {
    ($target:ident: $($module:ident::$name:ident),* $(,)?) => {
        [$(Scenario { name: stringify!($name), run: $module::$name, target: Target::$target, guest: true }),*]
    };
}

pub(crate) fn all() -> Vec<Scenario> {
    let simulated = scenarios![Test:
        policies::fleet_a_bad_policy_changes_nothing_and_holds_up_no_other,
        policies::fleet_a_policy_is_not_root_and_a_misspelt_key_is_rejected,
        policies::fleet_a_node_writes_only_its_own_objects,
        policies::fleet_takes_the_policies_that_import_prints,
    ];
    let simulated = simulated.into_iter().chain(scenarios![Soak:
        policies::fleet_policies_that_cannot_be_read_stay_in_force,
        scale::fleet_a_node_with_4096_units_fits_in_its_object,
    ]);
    let simulated = simulated.chain(scenarios![Bench: scale::bench_fleet_of_200_nodes]);
    // What fits in CI's time when the guest is emulated.
    let always = scenarios![Test:
        passthrough::p5_a_card_moves_whole_does_dma_and_gets_its_drivers_back,
        guards::p4_the_nodes_own_nic_disk_and_display_are_refused,
        holders::who_names_a_pod_with_or_without_the_kubelet_and_history_keeps_it,
        handover::p3_release_one_reset_and_prepare_come_between_two_pods,
        restarts::p1_restarting_or_killing_any_party_disturbs_no_pod,
        guards::p4_a_disk_in_any_use_is_refused_and_its_idle_twin_is_taken,
        guards::p4_a_nic_in_any_use_is_refused_and_its_idle_twin_is_taken,
        storage_guards::plan_says_what_udev_has_found_on_a_drive,
        holders::a_host_process_makes_its_unit_unallocatable_until_it_closes,
        traffic::nics_carry_jumbo_frames_between_interfaces_that_a_cni_plugin_has_moved,
        nics::p9_nics_get_their_link_state_and_mtu_back,
        nics::nics_are_spread_over_for_a_container_that_wants_two_vfs,
        gpus::p3_gpu_gets_one_bus_reset_between_two_pods_and_its_neighbour_none,
        slices::slices_reach_qemu_change_type_after_their_holder_and_are_given_back,
        drives::p6_nvme_vfs_come_online_carry_io_and_are_erased,
        fleet::p7_one_policy_gives_a_node_its_pool_and_kubectl_says_who_has_what,
        manual::the_readme_does_its_three_jobs_and_a_capture_reads_as_the_node,
        package::the_group_may_only_read_and_others_cannot_connect,
        package::the_units_are_sandboxed,
        dra::dra_claims_pick_by_address_by_serial_and_by_numa_node,
        gate::with_the_gate_pods_survive_a_cold_start_and_a_late_shim,
        deb::p1_the_debs_install_upgrade_under_a_holder_and_go,
        boots::p2_after_a_power_cut_a_pod_gets_the_same_hardware_or_none,
    ];
    let long = scenarios![Soak:
        drives::p10_a_drive_asked_for_by_serial_is_erased_between_two_pods,
        changes::p7_a_change_to_a_held_unit_waits_for_its_pod_and_can_be_cancelled,
        package::p9_give_back_and_removal_leave_the_host_as_it_was,
        passthrough::a_scheduled_pod_opens_its_vf_and_sees_no_other_group,
        recovery::generated_files_and_their_folders_come_back,
        gpus::p3_gpu_alone_keeps_others_from_its_audio_function,
        passthrough::a_broken_config_leaves_the_running_one_in_force,
        storage_guards::p4_a_drive_that_the_kernel_exports_is_refused,
        storage_guards::p4_a_drive_of_a_subsystem_is_refused_while_its_generic_node_is_open,
        handover::a_hook_that_fails_or_hangs_keeps_the_container_from_starting,
        restarts::an_empty_pool_rejects_a_pod_that_skips_the_scheduler,
        passthrough::devices_that_share_a_group_are_one_unit,
        commands::p9_bind_and_vfs_are_undone_to_the_letter,
        guards::p4_a_group_with_a_member_in_use_is_refused_unless_forced,
        guards::p4_what_the_host_used_is_refused_at_boot_before_it_is_used_again,
        holders::who_finds_a_static_pod_and_one_allocated_while_the_agent_was_down,
        handover::p3_an_init_container_or_a_restart_costs_no_reset,
        handover::p3_a_finished_pod_that_is_kept_gives_its_unit_up,
        restarts::pods_created_while_the_agent_restarts_all_start,
        topology::pods_run_under_single_numa_node_with_and_without_a_known_node,
        topology::a_request_stays_on_one_numa_node_and_under_the_nearest_bridge,
        changes::p7_pools_change_and_the_rpm_upgrades_around_a_running_pod,
        health::p6_a_card_that_is_plugged_and_pulled_comes_and_goes,
        health::p6_an_outside_unbind_and_destroyed_vfs_are_reported_and_repaired,
        health::p6_an_uncorrectable_error_withholds_a_unit_for_a_while,
        health::p6_a_lost_carrier_is_seen_without_opening_locking_or_waking_a_device,
        stuck::p8_an_unbind_blocked_in_the_kernel_stops_nothing_else,
        traffic::nics_carry_jumbo_frames_between_dpdk_pods,
        nics::p3_nics_keep_nothing_of_a_pod_and_all_that_the_next_one_has_set,
        nics::p4_nics_with_the_hosts_address_lose_no_packet_to_an_apply,
        gpus::gpu_and_companion_are_of_one_card_whichever_the_kubelet_allocates_first,
        slices::slices_vendor_script_finds_what_it_needs_in_the_sandbox,
        drives::p10_zeros_reach_every_block_through_a_real_queue,
        manual::every_hook_in_the_docs_runs,
        consumers::a_pod_that_is_not_root_gets_units_of_two_pools,
        consumers::a_host_driver_vf_stays_listed_while_its_netdev_is_in_a_pod,
        consumers::cdi_gives_a_node_with_no_owner_to_the_containers_user,
        storage_guards::p4_a_nic_that_carries_nvme_over_tcp_by_a_link_local_address_is_refused,
        storage_guards::p4_a_drive_under_a_raw_block_volume_is_refused,
        recovery::p3_hooks_that_fail_show_everywhere_and_uncordon_runs_release_again,
        recovery::p8_an_unwritable_folder_withholds_only_the_units_that_need_it,
        recovery::a_driver_that_is_still_loading_or_probing_is_waited_for,
        recovery::p6_an_old_error_of_a_vf_is_no_news_after_a_restart,
        recovery::p6_vfs_are_withheld_while_the_unload_of_their_pfs_driver_is_blocked,
        recovery::p1_a_shim_that_is_stopped_during_an_admission_finishes_it,
        recovery::p3_an_interface_in_the_next_pods_pinned_namespace_does_not_hold_it_up,
        migration::a_pod_of_the_old_plugin_keeps_its_vf_through_a_migration,
        package::p1_removing_the_package_touches_no_device,
        dra::p3_dra_deleting_the_pod_runs_release_and_the_reset,
        dra::p3_dra_and_the_device_plugin_never_offer_a_held_unit_twice,
        dra::dra_goes_on_working_with_the_account_of_a_dra_kubeconfig,
        fleet::dra_gives_each_container_its_own_extended_resource,
        fleet::kubectl_describe_explains_an_unhealthy_unit_a_quarantine_and_a_stopped_shim,
        dra_slices::p6_dra_a_pulled_or_cordoned_unit_leaves_its_slice,
        dra_restarts::p1_dra_restarts_and_an_api_server_outage_disturb_no_pod,
        gate::the_gate_opens_when_killed_or_when_the_shim_never_comes,
        boots::p5_a_power_cut_during_apply_ends_in_the_new_state_and_can_be_undone,
        slices::p2_slices_are_made_anew_between_pods_and_keep_their_uuid_through_a_power_cut,
        fleet::p2_a_policy_is_back_after_a_reboot_with_the_api_server_down,
        boots::a_pf_whose_driver_loads_late_gets_its_vfs,
        commands::p9_a_drive_cycles_10_times_and_its_twin_never_moves,
        dra_slices::dra_health_reaches_the_kubelet,
        dra_slices::dra_134_units_span_two_slices_and_an_idle_node_writes_nothing,
        gate::with_the_gate_pods_survive_4_more_cold_starts,
        gate::without_the_gate_a_late_shim_loses_pods,
        recovery::p9_after_a_reboot_give_back_leaves_the_vfs_of_a_pf_in_use_until_the_next_boot,
        storage_guards::a_pool_of_drives_is_whole_after_each_of_5_reboots,
        drives::p10_an_erase_is_done_again_after_a_kill_and_after_a_power_cut,
        drives::p10_data_outlasts_reboots_until_a_holder_has_gone_and_give_back_erases_first,
        drives::p10_a_name_and_an_owed_erase_follow_a_drive_to_another_slot,
        upgrade::p1_the_last_release_upgrades_under_a_pod_and_its_clients_work_with_this_agent,
        upgrade::one_link_points_every_unit_at_another_kubelet_root,
        variant::vfio_takes_a_variant_driver_that_is_loaded_and_vfio_pci_does_not,
        traffic::after_a_power_cut_interfaces_carry_jumbo_frames_with_no_command,
        traffic::after_a_power_cut_dpdk_pods_carry_jumbo_frames_with_no_command,
        traffic::with_noiommu_dpdk_pods_carry_frames_and_without_the_key_nothing_is_taken,
        boots::without_an_iommu_nothing_is_unbound_and_the_fix_is_named,
        dra_restarts::p2_dra_after_a_reboot_a_pod_waits_for_a_late_driver_and_gets_the_same_unit,
    ];
    let measured = scenarios![Bench:
        bench::bench_pods_with_a_vf_and_without,
        bench::bench_zeros_beside_dd,
        bench::bench_120_vfs_from_none_to_allocatable,
        bench::bench_two_pfs_at_once,
    ];
    simulated.map(|it| Scenario { guest: false, ..it }).chain(always).chain(long).chain(measured).collect()
}
