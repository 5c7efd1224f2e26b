//! Finding NVIDIA's headers and libraries, of CUDA 12 or 13, in a toolkit or in NVIDIA's Python
//! wheels.
//!
//! NVRTC is NVIDIA's library that compiles kernels at run time.

use std::env;
use std::ffi::c_int;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

use super::requirements::{CudaVersion, driver_version};

/// The major versions of CUDA that work, the preferred one first.
pub const MAJOR_VERSIONS: [u32; 2] = [13, 12];
/// The only header that the kernels include. Everything else that they use is built into NVRTC.
pub const HEADER: &str = "cuda_bf16.h";
/// Lists `nvidia` folders of wheels, as `PATH` lists folders. Fulmen's Python package sets it to
/// those of its own environment, which need not be that of the `python3` on the `PATH`.
const WHEELS_VARIABLE: &str = "FULMEN_NVIDIA_WHEELS";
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
    fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: the initializers of NVIDIA's libraries ask nothing of the caller.
        let library = unsafe { Library::new(&path) }.ok()?;
        Some(Self { path, library })
    }

    /// The library's version, if it is NVRTC.
    fn nvrtc_version(&self) -> Option<CudaVersion> {
        type NvrtcVersion = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;

        let mut version = CudaVersion::default();
        // SAFETY: the signature is that of nvrtc.h, and the pointers are to live integers.
        unsafe {
            self.library.get::<NvrtcVersion>("nvrtcVersion").ok()?(
                &mut version.major,
                &mut version.minor,
            )
        };
        Some(version)
    }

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

/// The first installation that can compile kernels for this driver. If there is none, this is the
/// first installation that was found, so that its problems can be reported.
pub fn chosen() -> &'static CudaInstallation {
    static CHOSEN: OnceLock<CudaInstallation> = OnceLock::new();
    CHOSEN.get_or_init(|| match env::var_os("CUDA_PATH") {
        Some(folder) if !folder.is_empty() => {
            first_usable(CudaInstallation::all_in(Path::new(&folder)))
        }
        _ => first_usable(search()),
    })
}

fn first_usable(candidates: impl IntoIterator<Item = CudaInstallation>) -> CudaInstallation {
    let mut first_found = None;
    for candidate in candidates {
        if candidate.is_usable() {
            return candidate;
        }
        first_found.get_or_insert(candidate);
    }
    first_found.unwrap_or_default()
}

/// The installations to try if the user has named none, in the order of preference.
fn search() -> impl Iterator<Item = CudaInstallation> {
    let listed = env::var_os(WHEELS_VARIABLE).unwrap_or_default();
    let listed_wheels = wheels_in(env::split_paths(&listed).collect());
    let toolkit = cubecl::cuda::install::cuda_path().map(|root| CudaInstallation::toolkit(&root));
    // Starting Python takes a moment, so it happens only if nothing before it is usable.
    let python_wheels = std::iter::once_with(python_wheel_folders).flat_map(wheels_in);
    listed_wheels
        .into_iter()
        .chain(toolkit)
        .chain(python_wheels)
}

/// The versions of CUDA in these `nvidia` folders.
fn wheels_in(folders: Vec<PathBuf>) -> Vec<CudaInstallation> {
    // An empty or relative entry depends on the current folder, which may hold anything, so no
    // library is loaded from there.
    folders
        .into_iter()
        .filter(|folder| folder.is_absolute())
        .flat_map(|folder| CudaInstallation::wheels(&folder))
        .collect()
}

/// The `nvidia` folders of the Python on the `PATH`, which is that of the active virtual or conda
/// environment.
fn python_wheel_folders() -> Vec<PathBuf> {
    let printed = Command::new("python3")
        .args(["-c", PRINT_IMPORT_PATH])
        .stdin(Stdio::null())
        .output();
    let printed = printed.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed)
        .lines()
        .map(|folder| Path::new(folder).join("nvidia"))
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
        let mut wheels = Self::wheels(folder);
        // A child process inherits the folder that `point_cubecl_at_headers` has named, which is
        // one package among the wheels.
        let siblings = folder.parent().map(Self::wheels).unwrap_or_default();
        wheels.extend(
            siblings
                .into_iter()
                .filter(|sibling| sibling.root.as_deref() == Some(folder)),
        );
        if wheels.is_empty() {
            vec![Self::toolkit(folder)]
        } else {
            wheels
        }
    }

    /// Whether kernels would be compiled by an NVRTC of the headers' version, and the driver could
    /// load them. Without a driver any version will do, so that `doctor` can still report on it.
    fn is_usable(&self) -> bool {
        if !self.has_headers() {
            return false;
        }
        let Some((_library, nvrtc)) = self.nvrtc() else {
            return false;
        };
        let suits_driver = driver_version().ok().is_none_or(|driver| nvrtc <= driver);
        let suits_headers = self.header_version().is_none_or(|headers| headers == nvrtc);
        // cudarc tries the name without a version first, which toolkits have and wheels do not.
        let is_hidden = LoadedLibrary::open(PathBuf::from("libnvrtc.so"))
            .and_then(|library| library.nvrtc_version())
            .is_some_and(|other| other != nvrtc);
        suits_driver && suits_headers && !is_hidden
    }

    pub fn header_folder(&self) -> Option<PathBuf> {
        self.root.as_ref().map(|root| root.join("include"))
    }

    pub fn has_headers(&self) -> bool {
        self.header_folder()
            .is_some_and(|folder| folder.join(HEADER).exists())
    }

    /// The version of CUDA that the headers belong to, if they state one.
    pub fn header_version(&self) -> Option<CudaVersion> {
        let text = fs::read_to_string(self.header_folder()?.join("cuda_runtime_api.h")).ok()?;
        let number = text
            .lines()
            .find_map(|line| line.strip_prefix("#define CUDART_VERSION"))?;
        number.trim().parse().ok().map(CudaVersion::from_number)
    }

    /// Loads `libNAME.so` in one of these major versions, from this installation or else from the
    /// loader's path.
    pub fn open_library(&self, name: &str, major_versions: &[u32]) -> Option<LoadedLibrary> {
        let system_search_path = PathBuf::new();
        for folder in self.library_folders.iter().chain([&system_search_path]) {
            for major in major_versions {
                let path = folder.join(format!("lib{name}.so.{major}"));
                if let Some(library) = LoadedLibrary::open(path) {
                    return Some(library);
                }
            }
        }
        None
    }

    /// Loads this installation's NVRTC, NVIDIA's run-time compiler, and returns it with its
    /// version.
    pub fn nvrtc(&self) -> Option<(LoadedLibrary, CudaVersion)> {
        let loaded = self.open_library("nvrtc", &MAJOR_VERSIONS)?;
        let version = loaded.nvrtc_version()?;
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
