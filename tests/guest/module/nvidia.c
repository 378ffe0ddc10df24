// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0
// A stand-in for the files and devices that NVIDIA's module shows to programs. It drives no hardware.
//
// It is called "nvidia" so that the kernel announces it under that name. The simulated driver tells it of instances:
//
//   echo "+ GPU GI CI" >/proc/driver/nvml-sim    one appears; CI is -1 for the GPU instance itself
//   echo "- GPU GI CI" >/proc/driver/nvml-sim    it goes
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>
#include <linux/uaccess.h>

enum { GPUS = 32, GIS = 15, CIS = 8, GPU_MAJOR = 195 };
enum { CONFIG_MINOR = 1, MONITOR_MINOR, FIRST_MINOR, MINORS = FIRST_MINOR + GPUS * GIS * (CIS + 1) };

// What an `access` file says. The index is the minor.
static struct capability {
	struct proc_dir_entry *folder;
	int mode, modify;
} capabilities[MINORS];

static struct proc_dir_entry *mig_folders[GPUS];
static int caps_major;
static DEFINE_MUTEX(lock);

static int minor_of(int gpu, int gi, int ci)
{
	return FIRST_MINOR + (gpu * GIS + gi) * (CIS + 1) + ci + 1;
}

static int copy_text(char *to, size_t room, const char __user *from, size_t length)
{
	if (length >= room)
		return -EINVAL;
	to[length] = 0;
	return copy_from_user(to, from, length) ? -EFAULT : 0;
}

static int access_show(struct seq_file *out, void *unused)
{
	struct capability *it = out->private;

	seq_printf(out, "DeviceFileMinor: %td\nDeviceFileMode: %d\nDeviceFileModify: %d\n", it - capabilities, it->mode,
		   it->modify);
	return 0;
}

static int access_open(struct inode *inode, struct file *file)
{
	return single_open(file, access_show, pde_data(inode));
}

static ssize_t access_write(struct file *file, const char __user *from, size_t length, loff_t *offset)
{
	struct capability *it = pde_data(file_inode(file));
	char text[128];
	int error = copy_text(text, sizeof(text), from, length);

	if (error)
		return error;
	sscanf(text, "DeviceFileModify: %d", &it->modify);
	return length;
}

static const struct proc_ops access_ops = {
	.proc_open = access_open,
	.proc_read = seq_read,
	.proc_lseek = seq_lseek,
	.proc_write = access_write,
	.proc_release = single_release,
};

// The file is read-only, as the real one is, so writing it takes CAP_DAC_OVERRIDE. `mode` is the device node's.
static void add_access_file(const char *name, struct proc_dir_entry *folder, int minor, int mode)
{
	capabilities[minor].mode = mode;
	capabilities[minor].modify = 1;
	proc_create_data(name, 0444, folder, &access_ops, &capabilities[minor]);
}

static void remove_instance(int gpu, int gi, int ci)
{
	struct capability *it = &capabilities[minor_of(gpu, gi, ci)];

	proc_remove(it->folder);
	// A GPU instance takes its compute instances along, which have the next minors.
	memset(it, 0, sizeof(*it) * (ci < 0 ? CIS + 1 : 1));
}

static void add_instance(int gpu, int gi, int ci)
{
	struct proc_dir_entry *parent = ci < 0 ? mig_folders[gpu] : capabilities[minor_of(gpu, gi, -1)].folder;
	int minor = minor_of(gpu, gi, ci);
	char name[16];

	if (!parent)
		return;
	snprintf(name, sizeof(name), ci < 0 ? "gi%d" : "ci%d", ci < 0 ? gi : ci);
	capabilities[minor].folder = proc_mkdir(name, parent);
	add_access_file("access", capabilities[minor].folder, minor, 0444);
}

static ssize_t control_write(struct file *file, const char __user *from, size_t length, loff_t *offset)
{
	char text[32], sign;
	int gpu, gi, ci;

	if (copy_text(text, sizeof(text), from, length) || sscanf(text, "%c %d %d %d", &sign, &gpu, &gi, &ci) != 4)
		return -EINVAL;
	if (gpu < 0 || gpu >= GPUS || gi < 0 || gi >= GIS || ci < -1 || ci >= CIS)
		return -EINVAL;
	mutex_lock(&lock);
	remove_instance(gpu, gi, ci);
	if (sign == '+')
		add_instance(gpu, gi, ci);
	mutex_unlock(&lock);
	return length;
}

// An NVML session keeps the control file open, and so keeps the module loaded.
static int control_open(struct inode *inode, struct file *file)
{
	return try_module_get(THIS_MODULE) ? 0 : -ENODEV;
}

static int control_release(struct inode *inode, struct file *file)
{
	module_put(THIS_MODULE);
	return 0;
}

static const struct proc_ops control_ops = {
	.proc_open = control_open,
	.proc_write = control_write,
	.proc_release = control_release,
};

static int minors_show(struct seq_file *out, void *unused)
{
	seq_printf(out, "config %d\nmonitor %d\n", CONFIG_MINOR, MONITOR_MINOR);
	for (int gpu = 0; gpu < GPUS; gpu++)
		for (int gi = 0; gi < GIS; gi++) {
			seq_printf(out, "gpu%d/gi%d/access %d\n", gpu, gi, minor_of(gpu, gi, -1));
			for (int ci = 0; ci < CIS; ci++)
				seq_printf(out, "gpu%d/gi%d/ci%d/access %d\n", gpu, gi, ci, minor_of(gpu, gi, ci));
		}
	return 0;
}

// Any open that the node's mode and the cgroup allow succeeds, and keeps the module loaded.
static const struct file_operations node_ops = { .owner = THIS_MODULE };

static int __init load(void)
{
	struct proc_dir_entry *all, *global;
	char name[16];
	int error;

	caps_major = __register_chrdev(0, 0, MINORS, "nvidia-caps", &node_ops);
	if (caps_major < 0)
		return caps_major;
	error = register_chrdev(GPU_MAJOR, "nvidia", &node_ops);
	if (error) {
		__unregister_chrdev(caps_major, 0, MINORS, "nvidia-caps");
		return error;
	}
	all = proc_mkdir("capabilities", proc_mkdir("driver/nvidia", NULL));
	global = proc_mkdir("mig", all);
	add_access_file("config", global, CONFIG_MINOR, 0400);
	add_access_file("monitor", global, MONITOR_MINOR, 0444);
	for (int gpu = 0; gpu < GPUS; gpu++) {
		snprintf(name, sizeof(name), "gpu%d", gpu);
		mig_folders[gpu] = proc_mkdir("mig", proc_mkdir(name, all));
	}
	proc_create_single("mig-minors", 0444, proc_mkdir("driver/nvidia-caps", NULL), minors_show);
	// Last, because the simulated driver answers once this file is there.
	proc_create("driver/nvml-sim", 0666, NULL, &control_ops);
	return 0;
}

static void __exit unload(void)
{
	remove_proc_entry("driver/nvml-sim", NULL);
	remove_proc_subtree("driver/nvidia-caps", NULL);
	remove_proc_subtree("driver/nvidia", NULL);
	unregister_chrdev(GPU_MAJOR, "nvidia");
	__unregister_chrdev(caps_major, 0, MINORS, "nvidia-caps");
}

module_init(load);
module_exit(unload);
MODULE_DESCRIPTION("Test stand-in for the files of NVIDIA's module");
MODULE_LICENSE("GPL");
