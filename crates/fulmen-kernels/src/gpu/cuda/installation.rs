//! Finding NVIDIA's headers and libraries, of CUDA 12 or 13, in a toolkit or in NVIDIA's Python
//! wheels.
//!
//! NVRTC is NVIDIA's library that compiles kernels at run time.

use std::env;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

use super::requirements::{CudaVersion, driver_version};

/// The major versions of CUDA that work, the preferred one first.
pub const MAJOR_VERSIONS: [u32; 2] = [13, 12];
/// The only header that the kernels include. Everything else that they use is built into NVRTC.
pub const HEADER: &str = "cuda_bf16.h";
/// Prints the folders that Python imports packages from.
const PRINT_IMPORT_PATH: &str = "import sys; print(*sys.path, sep='\\n')";

/// The folders of one version of CUDA.
#[derive(Clone, Debug, Default)]
pub struct CudaInstallation {
    /// The folder that holds `include`, or `None` if no CUDA was found.
    root: Option<PathBuf>,
    library_folders: Vec<PathBuf>,
}

/// A library that has been loaded.
pub struct LoadedLibrary {
    /// A bare file name if the system's loader found it.
    pub path: PathBuf,
    library: Library,
}

impl LoadedLibrary {
    /// Loads and keeps another library from the same folder, if it is there.
    pub fn keep_neighbour(&self, file_name: &str) {
        // SAFETY: the initializers of NVIDIA's libraries ask nothing of the caller.
        std::mem::forget(unsafe { Library::new(self.path.with_file_name(file_name)) });
    }

    /// Keeps the library loaded for as long as the process runs. cudarc asks for libraries by name,
    /// and is then given this one.
    pub fn keep(self) -> &'static Library {
        Box::leak(Box::new(self.library))
    }
}

/// The first installation that has the headers and whose NVRTC suits the driver. If there is none,
/// this is the first installation that was found, so that its problems can be reported.
pub fn chosen() -> &'static CudaInstallation {
    static CHOSEN: OnceLock<CudaInstallation> = OnceLock::new();
    CHOSEN.get_or_init(|| {
        let named = env::var_os("CUDA_PATH")
            .filter(|folder| !folder.is_empty())
            .map(PathBuf::from);
        let mut candidates = match &named {
            Some(folder) => CudaInstallation::all_in(folder),
            None => match cubecl::cuda::install::cuda_path().as_deref() {
                Some(root) => vec![CudaInstallation::toolkit(root)],
                None => Vec::new(),
            },
        };
        // Starting Python takes a moment, so it is asked last, and only on a machine that has a
        // driver.
        if named.is_none()
            && driver_version().is_ok()
            && !candidates.iter().any(CudaInstallation::is_usable)
        {
            candidates.extend(
                wheel_folders()
                    .iter()
                    .flat_map(|folder| CudaInstallation::wheels(folder)),
            );
        }
        let usable = candidates.iter().find(|candidate| candidate.is_usable());
        usable.or(candidates.first()).cloned().unwrap_or_default()
    })
}

/// The `nvidia` folders of the Python on the `PATH`, which is that of the active virtual or conda
/// environment.
fn wheel_folders() -> Vec<PathBuf> {
    let printed = Command::new("python3")
        .args(["-c", PRINT_IMPORT_PATH])
        .stdin(Stdio::null())
        .output();
    let printed = printed.map(|output| output.stdout).unwrap_or_default();
    let folders: Vec<PathBuf> = String::from_utf8_lossy(&printed)
        .lines()
        .map(PathBuf::from)
        .collect();
    // The import path starts with the current folder, which may hold anything, and no library is
    // loaded from there.
    folders
        .into_iter()
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join("nvidia"))
        .collect()
}

impl CudaInstallation {
    fn toolkit(root: &Path) -> Self {
        Self {
            root: Some(root.into()),
            library_folders: vec![root.join("lib64"), root.join("lib")],
        }
    }

    /// The versions of CUDA that pip has installed in its folder `nvidia`.
    fn wheels(nvidia: &Path) -> Vec<Self> {
        let from_packages = |runtime: &str, libraries: &[&str]| Self {
            root: Some(nvidia.join(runtime)),
            library_folders: libraries
                .iter()
                .map(|package| nvidia.join(package).join("lib"))
                .collect(),
        };
        // The wheels of CUDA 13 share one folder, and those of CUDA 12 have one each.
        let cuda_13 = from_packages("cu13", &["cu13", "nccl"]);
        let cuda_12 = from_packages("cuda_runtime", &["cuda_nvrtc", "cublas", "nccl"]);
        [cuda_13, cuda_12]
            .into_iter()
            .filter(Self::has_headers)
            .collect()
    }

    /// The installations in a folder that the user has named: wheels, or else a toolkit.
    fn all_in(folder: &Path) -> Vec<Self> {
        let wheels = Self::wheels(folder);
        if wheels.is_empty() {
            vec![Self::toolkit(folder)]
        } else {
            wheels
        }
    }

    fn is_usable(&self) -> bool {
        let suits_driver =
            |nvrtc: CudaVersion| driver_version().is_ok_and(|driver| nvrtc <= driver);
        self.has_headers()
            && self
                .nvrtc()
                .is_some_and(|(_, version)| suits_driver(version))
    }

    pub fn header_folder(&self) -> Option<PathBuf> {
        self.root.as_ref().map(|root| root.join("include"))
    }

    pub fn has_headers(&self) -> bool {
        self.header_folder()
            .is_some_and(|folder| folder.join(HEADER).exists())
    }

    /// Loads `libNAME.so` in one of these major versions, from this installation or else from the
    /// loader's path.
    pub fn open_library(&self, name: &str, major_versions: &[u32]) -> Option<LoadedLibrary> {
        let system_search_path = PathBuf::new();
        for folder in self.library_folders.iter().chain([&system_search_path]) {
            for major in major_versions {
                let path = folder.join(format!("lib{name}.so.{major}"));
                // SAFETY: the initializers of NVIDIA's libraries ask nothing of the caller.
                if let Ok(library) = unsafe { Library::new(&path) } {
                    return Some(LoadedLibrary { path, library });
                }
            }
        }
        None
    }

    /// Loads this installation's NVRTC, NVIDIA's run-time compiler, and returns it with its
    /// version.
    pub fn nvrtc(&self) -> Option<(LoadedLibrary, CudaVersion)> {
        type NvrtcVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;

        let loaded = self.open_library("nvrtc", &MAJOR_VERSIONS)?;
        let mut version = CudaVersion::default();
        // SAFETY: the signature is that of nvrtc.h, and the pointers are to live integers.
        unsafe {
            loaded.library.get::<NvrtcVersion>("nvrtcVersion").ok()?(
                &mut version.major,
                &mut version.minor,
            )
        };
        Some((loaded, version))
    }

    /// Points CubeCL at these headers. CubeCL takes them from `include` under `CUDA_PATH`, and from
    /// nowhere else.
    pub fn point_cubecl_at_headers(&self) {
        if let Some(root) = &self.root
            && cubecl::cuda::install::cuda_path().as_ref() != Some(root)
        {
            // SAFETY: Rust's own readers of the environment take a lock, so only C code on another
            // thread could race with this. It runs once, before the driver is initialized and
            // starts its threads.
            unsafe { env::set_var("CUDA_PATH", root) };
        }
    }
}
