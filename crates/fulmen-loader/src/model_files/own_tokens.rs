//! Fits a contract to the tokens that a model was trained on.
//!
//! A contract that comes with a model says everything about its tokens. A built-in contract is that
//! of one of H2O's models, and the contract of an adapter's base is the base's. Either must then
//! give way to the model's own word split, chat template and BOS token.

use std::path::Path;

use fulmen_decision::{ChatMarkup, ChatSettings, Contract, DecisionFile, ServeConfig, Tokenizer};
use fulmen_models::{Checkpoint, DecisionDefaults};

use super::shipped;
use crate::error::LoadError;

/// What a model's files say about its tokens.
pub(super) struct OwnTokens<'a> {
    defaults: DecisionDefaults,
    base: &'a Path,
    tokenizer: &'a Tokenizer,
    base_chat: &'a ChatSettings,
    /// The adapter's folder, if there is an adapter.
    adapter: Option<&'a Path>,
    /// The base's settings, with the adapter's chat template if it has one.
    pub chat: ChatSettings,
}

impl<'a> OwnTokens<'a> {
    pub fn open(
        checkpoint: &Checkpoint,
        base: &'a Path,
        tokenizer: &'a Tokenizer,
        base_chat: &'a ChatSettings,
        adapter: Option<&'a Path>,
    ) -> Result<Self, LoadError> {
        let mut chat = base_chat.clone();
        if let Some(folder) = adapter {
            let own = ChatSettings::open(folder, tokenizer)?;
            if own.template.is_some() {
                chat.template = own.template;
                chat.bos_token = own.bos_token.or(chat.bos_token);
                chat.eos_token = own.eos_token.or(chat.eos_token);
            }
        }
        Ok(Self {
            defaults: checkpoint.config().architecture.decision_defaults(),
            base,
            tokenizer,
            base_chat,
            adapter,
            chat,
        })
    }

    /// The architecture's contract as H2O's server would ask this model: with H2O's word split, and
    /// with no token added. A `serve_config.json` describes changes to this contract, and Fulmen
    /// 0.1.0 used it for every model that had none.
    pub fn built_in_contract(&self) -> Result<Contract, LoadError> {
        let mut contract = Contract::open(self.defaults.contract)?;
        if self.defaults.adopts_chat_template {
            let markup = ChatMarkup::of_template_alone(self.base_chat, contract.system_text());
            contract.adopt_chat_format(markup, self.base_chat);
        }
        contract.keep_single_token_labels(self.tokenizer);
        Ok(contract)
    }

    /// The contract of a model that came with none. It equals `built_in` wherever that gives the
    /// same tokens, so that such a model keeps its identity.
    pub fn default_contract(&self, built_in: &Contract) -> Result<Contract, LoadError> {
        let mut contract = built_in.clone();
        if self.is_h2os_adapter() {
            return Ok(contract);
        }
        if contract.split.is_some() && contract.split != self.tokenizer.split() {
            contract.split = None;
            contract.name += "-own-split";
        }
        if self.defaults.adopts_chat_template && !self.has_adapters_template() {
            contract.set_chat_markup(self.markup(self.base, built_in)?);
        }
        self.follow_adapter(contract, built_in)
    }

    /// Gives the contract of an adapter's base the chat markup and the word split that were saved
    /// with the adapter. Fails if the adapter's tokenizer differs in more than its split.
    pub fn follow_adapter(
        &self,
        mut contract: Contract,
        built_in: &Contract,
    ) -> Result<Contract, LoadError> {
        let Some(folder) = self.adapter else {
            return Ok(contract);
        };
        let has_own_contract = [DecisionFile::FILE, ServeConfig::FILE]
            .iter()
            .any(|name| folder.join(name).exists());
        if has_own_contract || self.is_h2os_adapter() {
            return Ok(contract);
        }

        let mut markup = built_in
            .chat_markup()
            .expect("a built-in contract has its markup in strings");
        if self.has_adapters_template() {
            let own_markup = self.markup(folder, built_in)?;
            if contract.chat_markup().is_some() {
                contract.set_chat_markup(own_markup.clone());
            } else if own_markup != markup {
                return Err(LoadError::ChatTemplateOutsideContract {
                    adapter: folder.into(),
                });
            }
            markup = own_markup;
        }

        let file = folder.join(Tokenizer::FILE);
        if file.exists() {
            let own = shipped::read_tokenizer_file(&file)?;
            if !self.tokenizer.can_stand_in_for(&own, &markup) {
                return Err(LoadError::AdapterTokenizer { file });
            }
            if own.split().is_some() && own.split() != contract.split.or(self.tokenizer.split()) {
                contract.split = own.split();
            }
        }
        Ok(contract)
    }

    fn has_adapters_template(&self) -> bool {
        self.chat.template != self.base_chat.template
    }

    /// H2O publishes the adapter of a model in a subfolder of that model. The adapter runs on the
    /// stock base, but was trained on H2O's tokens.
    fn is_h2os_adapter(&self) -> bool {
        self.adapter
            .is_some_and(|folder| folder.join("..").join(ServeConfig::FILE).exists())
    }

    /// The markup of the chat template in force. An error names `model` as the template's owner.
    fn markup(&self, model: &Path, built_in: &Contract) -> Result<ChatMarkup, LoadError> {
        ChatMarkup::of_model(&self.chat, self.tokenizer, built_in.system_text()).map_err(|cause| {
            LoadError::ChatTemplate {
                model: model.into(),
                cause: Box::new(cause),
            }
        })
    }
}
