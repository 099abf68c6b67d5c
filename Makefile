# docs/testing.md describes these targets.

# The build that the lab installs. Debug shares all its work with the tests. Release is what ships, and so much quicker
# under emulation that a long run makes up for building it.
PROFILE ?= $(if $(filter soak older,$(MAKECMDGOALS)),release,debug)
# Runs only the lab scenarios whose name holds one of these words, or these sections of the benchmark.
ONLY ?=

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
PACKAGES := pcie-agent pcie-dra pcie-cluster kubectl-pcie
NODE_PROGRAMS := -p pcie-agent -p pcie-shim -p agentctl
SHIPPED := $(NODE_PROGRAMS) -p pcie-dra -p pcie-cluster -p kubectl-pcie
# Built apart, so that none of the features that the tests need reach the shipped binaries.
RELEASE_HELPERS := cargo build --locked --release -p pcie-fake -p pcie-lab
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$(PATH):/usr/sbin:/sbin")
# The simulated nodes run their programs from that folder.
LAB := $(AS_ROOT) env PCIE_LAB_PROGRAMS="$(TARGET)/$(PROFILE)" "$(TARGET)/debug/pcie-lab"

# Debian's rpm has no macros for systemd.
MACROS = $$([ ! -d "$(TARGET)/systemd-macros" ] || echo "--load=$(TARGET)/systemd-macros/macros.systemd")
# $(call package,PROFILE,FOLDER,MORE ARGUMENTS)
package = rm -rf "$(2)" && rpmbuild --quiet -bb pcie-agent.spec --define "checkout $(CURDIR)" \
	--define "_topdir $(TARGET)/rpmbuild" --define "_rpmdir $(2)" --define "programs $(TARGET)/$(1)" \
	--define '_rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' $(3)
# The commit of the last release, which the lab upgrades from.
RELEASED := 4b15ba8
# The scenarios that run on older kubelets and kernels too.
CORE := p5_a_card p4_the_nodes_own who_names p3_release_one p1_restarting p7_a_change p2_after_a_power_cut_a_pod
# An emulated guest is slow to decompress.
FOR_LAB := --define '_binary_payload w0.ufdio' --define '_build_id_links none'
# $(call lab_debs,PROFILE,FOLDER,REVISION AND PACKAGES)
lab_debs = rm -rf "$(2)" && DEB_COMPRESSION=none packaging/deb.sh "$(TARGET)/$(1)" "$(2)" $(3)

.PHONY: debug release deps check test lab soak older demo bench rpm-tools rpm srpm srpm-check deb lab-packages lab-up lab-down
.NOTPARALLEL:

debug:
	@packaging/deps.sh build
	cargo build --locked --workspace --all-targets

release:
	@packaging/deps.sh build
	cargo build --locked --release $(SHIPPED)

deps:
	@packaging/deps.sh check rpm lab

check:
	@packaging/deps.sh check
	cargo fmt --all --check
	shellcheck .ci/run packaging/*.sh tests/lab/image/*.sh
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo test --locked --workspace

test: check lab

lab: deps lab-packages
	$(LAB) run $(ONLY)

soak: deps lab-packages $(TARGET)/lab/rpm/released
	$(LAB) run --soak $(ONLY)
	$(if $(ONLY),,$(MAKE) older srpm-check)
	$(if $(ONLY),,PCIE_SOAK=1 cargo test --locked --workspace)

older: deps lab-packages
	$(LAB) down
	PCIE_LAB_KUBELET_VERSION=1.29.4 PCIE_LAB_GUEST=linux-6.1 $(LAB) run $(CORE)
	PCIE_LAB_KUBELET_VERSION=1.31.4 PCIE_LAB_GUEST=small $(LAB) run $(CORE)

# Much of building the guest is waiting for downloads, so it runs beside the compiler.
demo: export PCIE_LAB_GUEST = small
demo:
	@packaging/deps.sh lab
	@$(AS_ROOT) true
	$(AS_ROOT) tests/lab/image/build.sh >/dev/null & CARGO_INCREMENTAL=0 cargo build --locked $(NODE_PROGRAMS) -p pcie-lab; \
		built=$$?; wait $$! && exit $$built
	@$(call lab_debs,debug,$(TARGET)/lab/deb/demo,1 pcie-agent)
	$(LAB) demo

bench: release
	$(RELEASE_HELPERS) --bin bench --bin null-plugin
	$(AS_ROOT) "$(TARGET)/release/bench" $(ONLY)
	$(if $(ONLY),,$(MAKE) lab PROFILE=release ONLY=bench_)

rpm-tools:
	@packaging/deps.sh rpm
	@rpm --eval '%{?_unitdir}' | grep -q . || packaging/systemd-macros.sh "$(TARGET)/systemd-macros"

rpm: rpm-tools release
	$(call package,release,$(TARGET)/rpm,$(MACROS))
	@ls "$(TARGET)"/rpm/*.rpm

deb: release
	rm -rf "$(TARGET)/deb" && packaging/deb.sh "$(TARGET)/release" "$(TARGET)/deb" 1 $(PACKAGES)
	@ls "$(TARGET)"/deb/*.deb

# Of HEAD, for a build on Fedora or RHEL: rpmbuild --rebuild target/srpm/*.src.rpm
srpm:
	@packaging/deps.sh rpm
	rm -rf "$(TARGET)/srpm" && mkdir -p "$(TARGET)/srpm"
	name=$$(rpmspec --query --srpm --queryformat '%{NAME}-%{VERSION}' pcie-agent.spec) && \
		git archive --prefix="$$name/" --output="$(TARGET)/srpm/$$name.tar.gz" HEAD && cd "$(TARGET)/srpm" && \
		tar -xf "$$name.tar.gz" && cargo vendor --quiet --locked --versioned-dirs --manifest-path "$$name/Cargo.toml" vendor >/dev/null && \
		tar -czf "$$name-vendor.tar.gz" vendor && rpmbuild --quiet -bs "$$name/pcie-agent.spec" \
		--define "_topdir $(TARGET)/rpmbuild" --define "_sourcedir $(TARGET)/srpm" --define "_srcrpmdir $(TARGET)/srpm" && \
		rm -r "$$name" vendor ./*.tar.gz
	@ls "$(TARGET)"/srpm/*.rpm

# With no network and no cache of crates. It is not optimised, to save time.
srpm-check: rpm-tools srpm
	top=$$(mktemp -d) && $(AS_ROOT) unshare --net env -u CARGO_TARGET_DIR CARGO_HOME="$$top/cargo" \
		CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
		rpmbuild --quiet --rebuild --nodeps $(MACROS) --define "_topdir $$top" "$(TARGET)"/srpm/*.src.rpm && \
		rpm2cpio "$$top"/RPMS/*/kubectl-pcie-*.rpm | grep -ac 'Tokio Contributors' >/dev/null && ls "$$top"/RPMS/*/ && $(AS_ROOT) rm -r "$$top"

# Two revisions of each, so that one can upgrade to the other.
lab-packages: rpm-tools debug $(PROFILE)
	$(if $(filter release,$(PROFILE)),$(RELEASE_HELPERS) --bin fake-agent --bin pcie-lab-guest)
	@$(call package,$(PROFILE),$(TARGET)/lab/rpm/1,$(FOR_LAB) $(MACROS))
	@$(call package,$(PROFILE),$(TARGET)/lab/rpm/2,$(FOR_LAB) $(MACROS) --define 'package_release 2')
	@for revision in 1 2; do \
		$(call lab_debs,$(PROFILE),$(TARGET)/lab/deb/$$revision,$$revision $(PACKAGES)) && \
		(cd "$(TARGET)/lab/deb/$$revision" && dpkg-scanpackages . >Packages 2>/dev/null) || exit; \
	done

$(TARGET)/lab/rpm/released:
	rm -rf "$(TARGET)/released/source" && mkdir -p "$(TARGET)/released/source"
	git archive $(RELEASED) | tar -x -C "$(TARGET)/released/source"
	cd "$(TARGET)/released/source" && cargo build --locked $(NODE_PROGRAMS) -p pcie-dra --target-dir "$(TARGET)/released" && \
		$(call package,released/debug,$@,$(FOR_LAB) --define "checkout $(TARGET)/released/source")

lab-up: deps lab-packages
	$(LAB) up

lab-down:
	$(LAB) down
