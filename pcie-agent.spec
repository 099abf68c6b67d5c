# With --define 'programs DIR' --define 'checkout DIR', nothing is unpacked or compiled.
%global program_dir %{?programs}%{!?programs:target/release}
# The release profile strips them, which leaves nothing for a debuginfo package.
%global debug_package %{nil}
# Fedora and RHEL 10 would set RUSTFLAGS, which hides .cargo/config.toml.
%undefine _auto_set_build_flags

%global node_units pcie-agent.service pcie-shim.service
# Release 0.1.0, if it was built on Debian, restarts its services before systemd's triggers have loaded the new units.
%global reload_on_upgrade [ $1 -eq 1 ] || [ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%if ! 0%{?fedora}%{?rhel}
# Debian's script for compressing man pages does not run under dash.
%global __brp_compress %{nil}
%endif

Name:           pcie-agent
Version:        0.2.0
Release:        %{?package_release}%{!?package_release:1}%{?dist}
Summary:        PCIe passthrough for a Kubernetes node
# Ours is the first. The others are those of the crates that are linked in.
License:        Apache-2.0 AND MIT AND ISC AND BSD-3-Clause AND Unicode-3.0 AND Zlib
Source0:        %{name}-%{version}.tar.gz
# The output of `cargo vendor`.
Source1:        %{name}-%{version}-vendor.tar.gz

%if 0%{?fedora} || 0%{?rhel}
BuildRequires:  systemd-rpm-macros
%endif
%if %{undefined programs}
BuildRequires:  cargo >= 1.95
BuildRequires:  rust >= 1.95
BuildRequires:  gcc
BuildRequires:  binutils
%endif
Requires:       systemd
Requires:       kmod
Recommends:     hwdata

%description
An agent that owns a node's PCIe devices: it makes VFs, binds whole IOMMU groups
to VFIO, knows who holds each device, and resets it between holders. A device
plugin offers them to the kubelet, and agentctl to the operator.

%package -n pcie-dra
Summary:        Dynamic Resource Allocation driver for pcie-agent
Requires:       %{name} = %{version}-%{release}

%description -n pcie-dra
Serves pcie-agent's pools through Kubernetes Dynamic Resource Allocation.

%package -n pcie-cluster
Summary:        Kubernetes client for pcie-agent
Requires:       %{name} = %{version}-%{release}

%description -n pcie-cluster
Brings a cluster's PciePolicy objects to pcie-agent, and tells the cluster of
the node's devices, their holders and their problems.

%package -n kubectl-pcie
Summary:        kubectl plugin for a cluster that runs pcie-agent

%description -n kubectl-pcie
Shows the PCIe devices of all nodes, and who holds them. It needs no agent.

%prep
%if %{undefined programs}
%autosetup -a 1
printf '%%s\n' '[source]' 'crates-io.replace-with = "vendor"' 'vendor.directory = "vendor"' >>.cargo/config.toml
%endif

%build
%if %{undefined programs}
cargo build --release --frozen -p pcie-agent -p pcie-shim -p agentctl -p pcie-dra -p pcie-cluster -p kubectl-pcie
%endif

%install
%{?checkout:cd "%{checkout}"}
for package in pcie-agent pcie-dra pcie-cluster kubectl-pcie; do
    packaging/install.sh "$package" "%{program_dir}" %{buildroot}
    install -d "%{buildroot}%{_datadir}/licenses/$package"
    packaging/licences.sh "$package" >"%{buildroot}%{_datadir}/licenses/$package/LICENSE"
done

%post
# No file belongs to the group, so it need not exist any earlier than this.
systemd-sysusers %{_sysusersdir}/pcie-agent.conf || :
%systemd_post %{node_units} pcie-gate.service
%{reload_on_upgrade}

%preun
# Stopping the units touches no device. `agentctl give-back` returns the devices, if run before.
%systemd_preun %{node_units} pcie-gate.service

%postun
%systemd_postun_with_restart %{node_units}

%post -n pcie-dra
%systemd_post pcie-dra.service
%{reload_on_upgrade}

%preun -n pcie-dra
%systemd_preun pcie-dra.service

%postun -n pcie-dra
%systemd_postun_with_restart pcie-dra.service

%post -n pcie-cluster
%systemd_post pcie-cluster.service

%preun -n pcie-cluster
%systemd_preun pcie-cluster.service

%postun -n pcie-cluster
%systemd_postun_with_restart pcie-cluster.service

%files
%license %{_datadir}/licenses/%{name}
%doc %{_datadir}/doc/%{name}
%{_bindir}/pcie-agent
%{_bindir}/pcie-shim
%{_bindir}/agentctl
%{_unitdir}/pcie-agent.service
%{_unitdir}/pcie-shim.service
%{_unitdir}/pcie-gate.service
%{_prefix}/lib/systemd/network/05-pcie-agent.network
%{_udevrulesdir}/60-pcie-agent.rules
%{_sysusersdir}/pcie-agent.conf
%{_modulesloaddir}/pcie-agent.conf
%dir %{_sysconfdir}/pcie-agent
%dir %{_sysconfdir}/pcie-agent/conf.d
%config(noreplace) %{_sysconfdir}/pcie-agent/config.toml
%{_datadir}/bash-completion/completions/agentctl
%{_datadir}/zsh/site-functions/_agentctl
%{_datadir}/fish/vendor_completions.d/agentctl.fish
%{_datadir}/%{name}
%exclude %{_datadir}/%{name}/examples/dra
%{_mandir}/man*/*

%files -n pcie-dra
%license %{_datadir}/licenses/pcie-dra
%{_bindir}/pcie-dra
%{_unitdir}/pcie-dra.service
%{_datadir}/%{name}/examples/dra

%files -n pcie-cluster
%license %{_datadir}/licenses/pcie-cluster
%{_bindir}/pcie-cluster
%{_unitdir}/pcie-cluster.service
%dir %{_sysconfdir}/pcie-agent/hooks

%files -n kubectl-pcie
%license %{_datadir}/licenses/kubectl-pcie
%{_bindir}/kubectl-pcie
