//! A node's GPUs, as NVIDIA's management library sees them. It is loaded at run time, if at all.

use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use apportion_api::node::GpuReading;
use apportion_trust::peer;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use procfs::process::Process;

/// One GPU that a node offers.
#[derive(Clone, Debug, Default)]
pub struct Gpu {
    /// The library's name for it, if the library knows it.
    pub uuid: Option<String>,
    /// Such as `a100-sxm4-80gb`.
    pub model: Option<String>,
    /// Its device file.
    pub file: Option<PathBuf>,
    /// Why the library could not describe it. It keeps its number, since jobs may hold the next.
    pub fault: Option<String>,
}

/// The library, and what it has found.
#[derive(Debug, Default)]
pub struct Library {
    nvml: Option<Nvml>,
    /// In the order in which `nvidia-smi` numbers them.
    pub gpus: Vec<Gpu>,
    /// Why a GPU that may be there is not among those.
    pub faults: Vec<String>,
}

/// The maker and the brand say nothing that a job would choose by.
fn model_of(name: &str) -> String {
    let name = name.to_lowercase();
    let words = name.split(|it: char| !it.is_ascii_alphanumeric());
    let words = words.filter(|word| !["", "nvidia", "tesla", "geforce"].contains(word));
    words.collect::<Vec<_>>().join("-")
}

impl Library {
    /// On a machine that lacks it, this finds nothing.
    pub fn load() -> Self {
        let mut library = Self::default();
        let counted = Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml)));
        let (count, nvml) = match counted {
            Ok(counted) => counted,
            Err(NvmlError::LibloadingError(_)) => return library,
            Err(error) => {
                library
                    .faults
                    .push(format!("NVIDIA's library is installed, but finds no GPUs: {error}"));
                return library;
            }
        };
        for number in 0..count {
            let describe = |device: Device| {
                let file =
                    device.minor_number().ok().map(|minor| format!("/dev/nvidia{minor}").into());
                Ok(Gpu {
                    uuid: Some(device.uuid()?),
                    model: Some(model_of(&device.name()?)),
                    file,
                    fault: None,
                })
            };
            let broken = |error: NvmlError| Gpu {
                fault: Some(format!("{error}; restart the agent once it is mended")),
                ..Gpu::default()
            };
            library
                .gpus
                .push(nvml.device_by_index(number).and_then(describe).unwrap_or_else(broken));
        }
        Self { nvml: Some(nvml), ..library }
    }

    /// Looks at one GPU, which had been idle for `idle_ms` if it still is.
    pub(crate) fn read(&self, gpu: &Gpu, idle_ms: u64) -> GpuReading {
        let Some((nvml, uuid)) = self.nvml.as_ref().zip(gpu.uuid.as_deref()) else {
            return GpuReading { fault: gpu.fault.clone(), ..GpuReading::default() };
        };
        let look = |device: Device| {
            let is_idle = if_supported(device.utilization_rates())?.is_some_and(|it| it.gpu == 0);
            let processes = if_supported(device.running_compute_processes())?.unwrap_or_default();
            let process = processes.first().map(|it| describe_process(it.pid));
            Ok(GpuReading { idle_ms: if is_idle { idle_ms } else { 0 }, process, fault: None })
        };
        let failed = |error: NvmlError| GpuReading {
            fault: Some(error.to_string()),
            ..GpuReading::default()
        };
        nvml.device_by_uuid(uuid).and_then(look).unwrap_or_else(failed)
    }
}

/// That a card or a driver cannot say is no fault in it.
fn if_supported<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported | NvmlError::NoPermission | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        result => result.map(Some),
    }
}

fn describe_process(pid: u32) -> String {
    let known = Process::new(pid as i32).and_then(|it| Ok((it.stat()?.comm, it.uid()?)));
    let known = known.map(|(program, uid)| {
        format!(" ({program}, of {})", peer::name_of(uid).unwrap_or_else(|| uid.to_string()))
    });
    format!("process {pid}{}", known.unwrap_or_default())
}

/// The major and minor numbers of a device file.
pub fn device_of(file: &Path) -> io::Result<(u32, u32)> {
    let named = |error| io::Error::other(format!("{}: {error}", file.display()));
    let metadata = file.metadata().map_err(|error| named(error.to_string()))?;
    match metadata.file_type().is_char_device() {
        true => Ok((rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()))),
        false => Err(named("it is not a character device".to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::model_of;

    #[test]
    fn a_model_is_what_tells_cards_apart() {
        assert_eq!(model_of("NVIDIA A100-SXM4-80GB"), "a100-sxm4-80gb");
        assert_eq!(model_of("NVIDIA GeForce RTX 4090"), "rtx-4090");
        assert_eq!(model_of("Tesla T4"), "t4");
    }
}
