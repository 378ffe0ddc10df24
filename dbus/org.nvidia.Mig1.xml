<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node>
  <!-- The object /org/nvidia/Mig1. Anyone may read. A change needs root or the polkit action named.
       Options, errors and JSON keys are in docs/reference/dbus.md. -->
  <interface name="org.nvidia.Mig1">
    <!-- Validates the request, then returns a job that outlives its caller. With the option "wait" it replies
         at the job's end, and a failure is an error. Needs org.nvidia.mig1.apply. -->
    <method name="Apply">
      <arg name="layout" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="job" type="o" direction="out"/>
    </method>
    <!-- What Apply would do: steps, units, blockers, resets and a digest. Blockers are no error here. -->
    <method name="Plan">
      <arg name="layout" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Plan for each of up to 32 layouts, from one read of the GPUs and the files. -->
    <method name="PlanEach">
      <arg name="layouts" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Tests the driver on these GPUs (indexes, PCI addresses or UUIDs), and puts their instances back. It is a job
         like Apply's. The options are "mode", "wait" and "wait-idle". Needs org.nvidia.mig1.apply. -->
    <method name="SelfTest">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="job" type="o" direction="out"/>
    </method>
    <!-- The units that SelfTest would stop, its blockers, and whether it would change each GPU's mode. -->
    <method name="PlanSelfTest">
      <arg name="gpus" type="as" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- The settings in force. -->
    <method name="Settings">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- A fresh read of the GPUs. Concurrent callers share one; during a job they get its latest. -->
    <method name="Status">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Each instance's memory, utilisation, processes and lease. It gives way to a job, and has no figures
         while one works. Users other than root share a recent measurement. -->
    <method name="Usage">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- The status, once the boot job has ended and no job is changing a GPU.
         The state is "applying" only if the time ran out. -->
    <method name="Wait">
      <arg name="timeout_usec" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Like Wait, and then also until every enabled bound unit is up on its instance. Returns the status, whose
         key serving says whether they are. -->
    <method name="WaitServing">
      <arg name="timeout_usec" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- The layouts of layouts.d, and those generated from the hardware. -->
    <method name="ListLayouts">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- The last 100 jobs, oldest first. -->
    <method name="History">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Checks of the host's set-up, each with a remedy. -->
    <method name="Doctor">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Leases devices from a pool ("3g", "20gb", "3g,1g:2" or "gpu:2"), and returns the lease.
         Needs org.nvidia.mig1.lease. A caller that leaves the bus leaves the queue. Options:
           name (s)       gives it an environment file and a CDI device; its owner gets the same lease again
           gpus (as)      only these GPUs
           for (s or t)   how long it lasts, as "2h" or in microseconds
           wait (s or t)  how long to queue for room, or "forever"; the default is not to
           user (s)       the owner, if that is not the caller; needs org.nvidia.mig1.apply
           bind (b)       it ends with the caller's process, and does not come back after a reboot -->
    <method name="Acquire">
      <arg name="profile" type="s" direction="in"/>
      <arg name="options" type="a{sv}" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Ends the lease, or removes the waiting request, of this name or id. Another user's needs
         org.nvidia.mig1.apply. -->
    <method name="Release">
      <arg name="lease" type="s" direction="in"/>
    </method>
    <!-- The same, and it stops the lease's work: SIGTERM now, and SIGKILL after the grace setting. -->
    <method name="ForceRelease">
      <arg name="lease" type="s" direction="in"/>
    </method>
    <!-- Makes a lease last this long from now, and returns it. Another user's needs org.nvidia.mig1.apply. -->
    <method name="Extend">
      <arg name="lease" type="s" direction="in"/>
      <arg name="duration_usec" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Keeps the caller's cgroup, if it lies in a Slurm job, off the leases of every other job. Anyone may call it. -->
    <method name="ConfineToJob">
    </method>
    <!-- Each user's GPU-hours, leases and mean wait between two times since the epoch. An end of 0 is now. -->
    <method name="Accounting">
      <arg name="since_usec" type="t" direction="in"/>
      <arg name="until_usec" type="t" direction="in"/>
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- The leases, the requests that wait, what is free and the caller's quota. It does not call the driver. -->
    <method name="ListLeases">
      <arg name="json" type="s" direction="out"/>
    </method>
    <!-- Rolls the running job back, or else withdraws the one that waits for a reboot.
         Needs org.nvidia.mig1.apply. -->
    <method name="Cancel"/>
    <!-- Releases GPUs (indexes, PCI addresses or UUIDs; none means all) from the saved choice, and leaves
         their instances. Needs org.nvidia.mig1.apply. -->
    <method name="Forget">
      <arg name="gpus" type="as" direction="in"/>
    </method>
    <!-- For the node agent: says that the caller keeps the GPUs at "layout", the value of this Node's label. That holds
         until the caller's connection ends, or an empty layout withdraws it. Needs org.nvidia.mig1.apply. -->
    <method name="FollowLabel">
      <arg name="node" type="s" direction="in"/>
      <arg name="layout" type="s" direction="in"/>
    </method>
    <!-- Clears "failed", "degraded" and the reboot guard. Needs org.nvidia.mig1.reset-failed. -->
    <method name="ResetFailed"/>
    <!-- Checks the settings, and looks for drift now. Needs org.nvidia.mig1.reload. -->
    <method name="Reload"/>

    <!-- A job has ended. Its result is stored, and the properties have changed, before this is sent. -->
    <signal name="JobFinished">
      <arg name="job" type="o"/>
      <arg name="result" type="s"/>
    </signal>
    <!-- Status would now give another answer, or the files were reloaded. -->
    <signal name="Changed"/>
    <!-- ListLeases would now give another answer. -->
    <signal name="LeasesChanged"/>
    <!-- Sent only to the caller of a waiting Acquire, with its place in the queue. The first is 1. Beyond the
         tenth, it is sent only when the place has halved or doubled. -->
    <signal name="Queued">
      <arg name="position" type="u"/>
    </signal>

    <!-- unmanaged, ready, applying, drifted, reboot-required, no-driver, degraded or failed, as of the last
         read. No property calls the driver. -->
    <property name="State" type="s" access="read"/>
    <!-- The name last saved, or empty. -->
    <property name="Layout" type="s" access="read"/>
    <!-- The running job, or "/". -->
    <property name="CurrentJob" type="o" access="read"/>
    <property name="Version" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="const"/>
    </property>
  </interface>

  <!-- The objects /org/nvidia/Mig1/job/<id>, for the running job and the last 100. They survive a restart. -->
  <interface name="org.nvidia.Mig1.Job">
    <!-- Rolls back at the next safe step. Needs org.nvidia.mig1.apply. -->
    <method name="Cancel"/>
    <!-- Returns the job's report at its end, whatever the result. -->
    <method name="Wait">
      <arg name="json" type="s" direction="out"/>
    </method>

    <property name="Layout" type="s" access="read"/>
    <!-- wait-driver, plan, before, wait-idle, stop-clients, set-mode, set-instances, verify, start-services,
         save, roll-back, start-clients, after or done. -->
    <property name="Phase" type="s" access="read"/>
    <!-- From 0 to 1. -->
    <property name="Progress" type="d" access="read"/>
    <!-- The step under way, for people. -->
    <property name="Activity" type="s" access="read"/>
    <!-- Empty while it runs. Then applied, unchanged, refused, rolled-back, reboot-required, rebooting,
         degraded, interrupted or, for a job that migd began itself, failed. -->
    <property name="Result" type="s" access="read"/>
    <!-- The cause and the next step, or empty. -->
    <property name="Error" type="s" access="read"/>
    <!-- The D-Bus name of that error, or empty. -->
    <property name="ErrorName" type="s" access="read"/>
    <!-- The whole result as JSON, or empty while it runs. -->
    <property name="Report" type="s" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="invalidates"/>
    </property>
  </interface>
</node>
