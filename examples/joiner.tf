# Applies what `joiner template clusters/prod` has written to template.out, beside this file.

variable "asset_bucket" {
  description = "An existing S3 bucket in the cluster's region"
  type        = string
}

locals {
  out = "${path.module}/template.out"
}

resource "aws_s3_object" "asset" {
  for_each = fileset("${local.out}/assets", "**")
  bucket   = var.asset_bucket
  key      = each.value
  source   = "${local.out}/assets/${each.value}"

  # The functions read their configuration from this bucket, so an old asset must stay until the stack is updated.
  lifecycle {
    create_before_destroy = true
  }
}

# The template is too large to be passed inline. Its hash is in its key, so that each change updates the stack.
resource "aws_s3_object" "template" {
  bucket = var.asset_bucket
  key    = "joiner/${filesha256("${local.out}/template.json")}.template.json"
  source = "${local.out}/template.json"

  lifecycle {
    create_before_destroy = true
  }
}

data "aws_s3_bucket" "assets" {
  bucket = var.asset_bucket
}

resource "aws_cloudformation_stack" "joiner" {
  name         = "joiner-prod"
  template_url = "https://${data.aws_s3_bucket.assets.bucket_regional_domain_name}/${aws_s3_object.template.key}"
  parameters   = { AssetBucket = var.asset_bucket }
  capabilities = ["CAPABILITY_NAMED_IAM"]
  depends_on   = [aws_s3_object.asset]
}
