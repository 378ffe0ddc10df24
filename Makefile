CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
BIN ?= $(TARGET)/release
DOCS_TOOL ?= $(BIN)/migctl
ENABLE ?= yes

USR := $(DESTDIR)/usr
ETC := $(DESTDIR)/etc
UNITS := /usr/lib/systemd/system
LINKED_FROM_MANUAL := bench/README.md kubernetes/chart/values.yaml talos/examples/* tests/README.md tests/nvml-sim/README.md

.PHONY: build demo test test-guest lint bench install packages

build:
	$(CARGO) build --release --locked

demo:
	$(CARGO) build --locked --no-default-features --bin migctl
	@export XDG_STATE_HOME="$$(mktemp -d)" && trap 'rm -rf "$$XDG_STATE_HOME"' EXIT && \
	for command in "plan $(DEMO_LAYOUT)" "apply $(DEMO_LAYOUT)" "plan all-balanced --gpu 5,6" \
		"apply all-on-demand --gpu 7" "run 20gb -- printenv CUDA_VISIBLE_DEVICES"; do \
		printf '\n$$ migctl --simulate 8xA100-80GB %s\n' "$$command"; \
		$(TARGET)/debug/migctl --simulate 8xA100-80GB $$command || exit; \
	done
DEMO_LAYOUT := -f tests/fixtures/dgx-configmap.yaml -c research

test:
	tests/run

test-guest:
	tests/guest/run

lint:
	tests/lint

bench:
	bench/run $(PARTS)

packages:
	packaging/build

# Builds only if the binaries are missing, because `sudo make install` rarely has the user's toolchain.
$(TARGET)/release/migd:
	$(MAKE) build

install: $(BIN)/migd
	install -Dm755 -t $(USR)/bin $(BIN)/migd $(BIN)/migctl $(wildcard $(BIN)/mig-node-agent)
	install -Dm644 -t $(DESTDIR)$(UNITS) $(wildcard systemd/*.service) \
		$(if $(wildcard $(BIN)/mig-node-agent),kubernetes/mig-node-agent.service)
	install -Dm644 -t $(USR)/lib/systemd/catalog systemd/migd.catalog
	install -dm755 $(USR)/lib/systemd/system-generators $(ETC)/migd/config.d $(ETC)/migd/layouts.d
	ln -sfn ../../../bin/migd $(USR)/lib/systemd/system-generators/migd-generator
	install -Dm644 -t $(USR)/share/dbus-1/system.d dbus/org.nvidia.Mig1.conf
	install -Dm644 -t $(USR)/share/dbus-1/system-services dbus/org.nvidia.Mig1.service
	install -Dm644 -t $(USR)/share/dbus-1/interfaces dbus/org.nvidia.Mig1.xml
	install -Dm644 -t $(USR)/share/polkit-1/actions dbus/org.nvidia.mig1.policy
	install -Dm644 -t $(USR)/share/doc/migd README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md THIRD-PARTY-NOTICES
	for page in $(wildcard docs/*/* $(LINKED_FROM_MANUAL)); do install -Dm644 $$page $(USR)/share/doc/migd/$$page || exit; done
	install -Dm644 -t $(USR)/share/doc/migd/examples $(wildcard etc/examples/*)
	install -dm755 $(USR)/share/doc/migd/etc $(USR)/share/doc/migd/dbus
	ln -sfn ../examples $(USR)/share/doc/migd/etc/examples
	ln -sf ../../../dbus-1/interfaces/org.nvidia.Mig1.xml $(USR)/share/doc/migd/dbus/
	install -Dm644 -t $(USR)/share/migd slurm/slurm-jobs.conf
	install -Dm755 -t $(USR)/share/migd slurm/slurm-prolog slurm/slurm-epilog slurm/slurm-task-prolog
	install -Dm644 -t $(USR)/share/man/man8 systemd/migd.8
	test -e $(ETC)/migd/config.toml || install -m644 etc/config.toml $(ETC)/migd/config.toml
	made="$$(mktemp -d)" && trap 'rm -rf "$$made"' EXIT && $(DOCS_TOOL) generate-docs "$$made" && \
	install -Dm644 -t $(USR)/share/man/man1 "$$made"/man/*.1 && \
	install -Dm644 "$$made/completions/migctl.bash" $(USR)/share/bash-completion/completions/migctl && \
	install -Dm644 -t $(USR)/share/zsh/vendor-completions "$$made/completions/_migctl" && \
	install -Dm644 -t $(USR)/share/fish/vendor_completions.d "$$made/completions/migctl.fish"
ifeq ($(ENABLE),yes)
	install -dm755 $(ETC)/systemd/system/multi-user.target.wants
	ln -sf -t $(ETC)/systemd/system/multi-user.target.wants $(UNITS)/migd.service $(UNITS)/mig-ready.service
	ln -sfn $(UNITS)/migd.service $(ETC)/systemd/system/dbus-org.nvidia.Mig1.service
endif
ifeq ($(DESTDIR),)
	if test -d /run/systemd/system; then systemctl daemon-reload && systemctl reload dbus.service; fi
endif
