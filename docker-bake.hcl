# One image for each target and release in `targets`, which bake reads from docker-bake.json, a link
# to src/vllm_graft/stage/targets.json. `make bake` sets the variables.

variable "KIT_DIGESTS" {
  description = "A JSON object with the kit's digest on each release"
  default     = "{}"
}

variable "REVISION" {
  description = "The commit that is built"
  default     = ""
}

variable "REGISTRY" {
  description = "What goes before vllm-graft in each tag"
  default     = ""
}

kit_version = "0.2.0"

target "default" {
  matrix = {
    image = flatten([
      for name, target in targets : [
        for release, entry in target.releases :
        merge({ python = "python3" }, target, entry, { name = name, release = release })
      ]
    ])
  }
  name   = replace("${image.name}-${image.release}", ".", "_")
  target = "serve"
  tags = [
    "${REGISTRY == "" ? "" : "${REGISTRY}/"}vllm-graft:${kit_version}-vllm${image.release}-${image.name}"
  ]
  args = {
    BASE_IMAGE   = image.base
    PYTHON       = image.python
    VLLM_VERSION = image.release
    TARGET       = image.name
    KIT_DIGEST   = lookup(jsondecode(KIT_DIGESTS), image.release, "")
    KIT_VERSION  = kit_version
    REVISION     = REVISION
  }
}
