//! Queries and prepared queries over Arrow Flight SQL. The server keeps no state between requests.

use std::fmt::Display;

use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::FlightService;
use arrow_flight::sql::server::{FlightSqlService, PeekableFlightDataStream};
use arrow_flight::sql::{
    ActionClosePreparedStatementRequest, ActionCreatePreparedStatementRequest,
    ActionCreatePreparedStatementResult, CommandPreparedStatementQuery, CommandStatementQuery,
    DoPutPreparedStatementResult, ProstMessageExt, SqlInfo, TicketStatementQuery,
};
use arrow_flight::{Action, FlightDescriptor, FlightEndpoint, FlightInfo, Ticket};
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::prelude::{DataFrame, SQLOptions, SessionContext};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use tonic::{Request, Response, Result, Status};

/// Serves read-only queries in copies of this session.
pub(crate) struct QueryService(pub(crate) SessionState);

/// A statement and its parameters. The client stores it, so that the server can be stateless.
#[derive(Message)]
struct StatementHandle {
    #[prost(string, tag = 1)]
    sql: String,
    /// An Arrow IPC stream with one row, once parameters are bound.
    #[prost(bytes = "vec", optional, tag = 2)]
    parameters: Option<Vec<u8>>,
}

fn to_invalid_argument(error: impl Display) -> Status {
    Status::invalid_argument(error.to_string())
}

impl QueryService {
    /// Plans the query in `handle`. Each request gets its own session, so that none sees another's
    /// reports.
    async fn plan_query(&self, handle: &StatementHandle) -> datafusion::common::Result<DataFrame> {
        let state = SessionStateBuilder::new_from_existing(self.0.clone()).build();
        let read_only = SQLOptions::new()
            .with_allow_ddl(false)
            .with_allow_dml(false)
            .with_allow_statements(false);
        let session = SessionContext::new_with_state(state);
        let frame = session.sql_with_options(&handle.sql, read_only).await?;
        let Some(parameters) = &handle.parameters else { return Ok(frame) };
        let row = StreamReader::try_new(&parameters[..], None)?.next().transpose()?;
        let Some(row) = row.filter(|row| row.num_rows() == 1) else {
            return plan_err!("a query takes one row of parameters");
        };
        let values = row.columns().iter().map(|column| ScalarValue::try_from_array(column, 0));
        frame.with_param_values(values.collect::<Result<Vec<_>, _>>()?)
    }

    /// Returns the result's schema, and the ticket with which to fetch its rows.
    async fn build_flight_info(&self, handle: StatementHandle) -> Result<Response<FlightInfo>> {
        let frame = self.plan_query(&handle).await.map_err(to_invalid_argument)?;
        let ticket = TicketStatementQuery { statement_handle: handle.encode_to_vec().into() };
        let ticket = Ticket::new(ticket.as_any().encode_to_vec());
        let info = FlightInfo::new().with_endpoint(FlightEndpoint::new().with_ticket(ticket));
        // This is the schema that the rows are sent in: the encoder unpacks dictionaries.
        let encoded_schema = create_encoder(&frame).build(futures::stream::empty()).known_schema();
        let encoded_schema = encoded_schema.as_ref().unwrap_or(frame.schema().inner());
        Ok(Response::new(info.try_with_schema(encoded_schema).map_err(to_invalid_argument)?))
    }
}

fn create_encoder(frame: &DataFrame) -> FlightDataEncoderBuilder {
    FlightDataEncoderBuilder::new().with_schema(frame.schema().inner().clone())
}

#[tonic::async_trait]
impl FlightSqlService for QueryService {
    type FlightService = Self;

    async fn get_flight_info_statement(
        &self,
        command: CommandStatementQuery,
        _: Request<FlightDescriptor>,
    ) -> Result<Response<FlightInfo>> {
        self.build_flight_info(StatementHandle { sql: command.query, parameters: None }).await
    }

    async fn get_flight_info_prepared_statement(
        &self,
        command: CommandPreparedStatementQuery,
        _: Request<FlightDescriptor>,
    ) -> Result<Response<FlightInfo>> {
        self.build_flight_info(
            StatementHandle::decode(command.prepared_statement_handle)
                .map_err(to_invalid_argument)?,
        )
        .await
    }

    /// A client that disconnects drops the stream, which cancels the query.
    async fn do_get_statement(
        &self,
        ticket: TicketStatementQuery,
        _: Request<Ticket>,
    ) -> Result<Response<<Self as FlightService>::DoGetStream>> {
        let handle =
            StatementHandle::decode(ticket.statement_handle).map_err(to_invalid_argument)?;
        let frame = self.plan_query(&handle).await.map_err(to_invalid_argument)?;
        let encoder = create_encoder(&frame);
        let batches = frame.execute_stream().await.map_err(to_invalid_argument)?;
        let batches = batches.map_err(|error| FlightError::ExternalError(error.into()));
        Ok(Response::new(encoder.build(batches).map_err(Status::from).boxed()))
    }

    async fn do_action_create_prepared_statement(
        &self,
        request: ActionCreatePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<ActionCreatePreparedStatementResult> {
        let handle = StatementHandle { sql: request.query, parameters: None };
        let prepared_statement_handle = handle.encode_to_vec().into();
        let dataset_schema = self.build_flight_info(handle).await?.into_inner().schema;
        Ok(ActionCreatePreparedStatementResult {
            prepared_statement_handle,
            dataset_schema,
            ..Default::default()
        })
    }

    /// Binds parameters, by giving the client a new handle that holds them.
    async fn do_put_prepared_statement_query(
        &self,
        command: CommandPreparedStatementQuery,
        request: Request<PeekableFlightDataStream>,
    ) -> Result<DoPutPreparedStatementResult> {
        let mut handle = StatementHandle::decode(command.prepared_statement_handle)
            .map_err(to_invalid_argument)?;
        let data = request.into_inner().map_err(FlightError::from);
        let batches = FlightRecordBatchStream::new_from_flight_data(data);
        let batches: Vec<_> = batches.take(2).try_collect().await?;
        handle.parameters = match &batches[..] {
            [] => None,
            [row] => Some(encode_ipc_stream(row).map_err(to_invalid_argument)?),
            _ => return Err(to_invalid_argument("a query takes one row of parameters")),
        };
        let prepared_statement_handle = Some(handle.encode_to_vec().into());
        Ok(DoPutPreparedStatementResult { prepared_statement_handle })
    }

    async fn do_action_close_prepared_statement(
        &self,
        _: ActionClosePreparedStatementRequest,
        _: Request<Action>,
    ) -> Result<()> {
        Ok(())
    }

    async fn register_sql_info(&self, _: i32, _: &SqlInfo) {}
}

fn encode_ipc_stream(batch: &RecordBatch) -> datafusion::arrow::error::Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    writer.write(batch)?;
    writer.into_inner()
}
